"""`vjp`: it agrees with `value_and_grad`, and an array that changes gives no wrong gradient."""

import numpy as np
import pytest

import placeops
from placeops import (
    InvalidArgumentError,
    NotFoundError,
    capture,
    to_numpy,
    to_place,
    vjp,
)
from placeops.npu import NpuOpRunner
from placeops.opdefs.casekit import elementwise
from tests.program.derivatives import SEVERAL_OUTPUTS, SINGLE_OUTPUT, blocks_of
from tests.support import Boxed, randn

CHANGED = "was changed in place after vjp"


@pytest.mark.parametrize(
    "name",
    [*SEVERAL_OUTPUTS, *(pytest.param(x, marks=pytest.mark.thorough) for x in SINGLE_OUTPUT)],
)
def test_every_output_in_every_input(name):
    for block in blocks_of(name):
        expected = block.by_value_and_grad()
        pullback = vjp(name, **block.arguments(block.inputs))[1]
        cotangent = {f"{block.output}_grad": block.cotangent}
        found = pullback(**cotangent, outputs=[f"{x}_grad" for x in block.inputs])._asdict()
        block.assert_equal({x: found[f"{x}_grad"] for x in block.inputs}, expected)
        block.assert_is_the_slope(expected)


def test_cotangents_by_position_and_by_name_add_up(place):
    x, y_grad = randn(3, 4), randn(3, 4, seed=1)

    def gradients(x):
        pullback = vjp("layer_norm", x, place=place)[1]
        return pullback(y_grad).x_grad, pullback(y_grad, variance_grad=[1, 1, 1]).x_grad

    for run in (gradients, capture(gradients, place=place)):
        alone, both = map(to_numpy, run(x))
        np.testing.assert_allclose(both - alone, (x - x.mean(1, keepdims=True)) / 2, atol=1e-5)


def test_an_op_with_only_a_composite(scratch_registry):
    placeops.register_op("cube", **elementwise("x"), composite=lambda x: x * x * x)
    placeops.register_op("opaque", **elementwise("x"))
    placeops.register_kernel("opaque", device="cpu", dtypes=["float64"])(lambda ctx, x: -x)
    assert vjp("cube", [1, 2])[1]([1, 10]).x_grad.tolist() == [3, 120]
    with pytest.raises(NotFoundError, match="opaque: this op declares no gradient"):
        vjp("opaque", [1, 2])


def test_what_a_pullback_cannot_give_is_named():
    weight = randn(2, 2)
    pullback = vjp("spectral_norm", weight, randn(2), randn(2))[1]
    assert pullback(u_out_grad=[1, 1]) == (None, None, None)
    pullback = vjp("layer_norm", weight)[1]
    for cotangents, by_name, words in [
        ([weight], {"y_grad": weight}, "got 'y_grad'; it can still take mean_grad, variance_grad"),
        ([], {"mean_grad": randn(3)}, "mean_grad must be"),
        ([], {"mean_grad": np.ones(2)}, "mean_grad must be"),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            pullback(*cotangents, **by_name)


EDITS = {
    "refill": lambda x: x.fill(1),
    "negate": lambda x: np.negative(x, out=x),
    "reorder": lambda x: np.copyto(x, x[::-1].copy()),
    "row": lambda x: x[5].fill(0),
    "column": lambda x: x[:, 3].fill(0),
}


@pytest.mark.parametrize("shape", [(8, 6), (1024, 512)])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1], np.s_[:, :-1], "T"], ids=str)
def test_an_input_that_changes_is_an_error(shape, view):
    original = randn(*shape, dtype="float64")
    for edit in EDITS.values():
        x = original.copy().T if view == "T" else original.copy()[view]
        out, pullback = vjp("sin", x, variant="reference")
        edit(x)
        with pytest.raises(InvalidArgumentError, match=f"sin: x {CHANGED}"):
            pullback(out)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_element_of_a_mebibyte_is_seen(dtype):
    x = randn(512, 512, dtype=dtype)
    out, pullback = vjp("sin", x, variant="reference")
    x[317, 101] += 1
    with pytest.raises(InvalidArgumentError, match=CHANGED):
        pullback(out)


def test_only_what_this_gradient_reads_must_stay():
    x = np.diag([1.0, np.nan])
    out, pullback = vjp("softmax", x)
    expected = pullback(out).x_grad
    x += 1
    np.testing.assert_array_equal(pullback(out).x_grad, expected)
    out *= 2
    with pytest.raises(InvalidArgumentError, match=f"softmax: out {CHANGED}"):
        pullback(out)
    (values, vectors), pullback = vjp("eigvalsh", np.diag([1.0, 2.0]))
    values += 1
    np.testing.assert_array_equal(pullback(values).x_grad, np.diag([2, 3]))
    with pytest.raises(InvalidArgumentError, match=f"eigenvalues {CHANGED}"):
        pullback(eigenvectors_grad=vectors)


@pytest.mark.places("npu", "gpu", "emulated_cuda")
def test_a_device_array_that_changes_leaves_the_gradient_right(place):
    host = randn(4, 5)
    for op, slope in [("sin", np.cos(host)), ("exp", np.exp(host))]:
        x, ones = to_place(host, place), to_place(np.ones_like(host), place)
        with placeops.trace() as trace:
            out, pullback = vjp(op, x)
        assert "copy" not in [event.name for event in trace.events]
        for array in (x, out):
            overwrite(array, ones)
        assert (to_numpy(x) == 1).all()
        np.testing.assert_allclose(to_numpy(pullback(ones).x_grad), slope, rtol=1e-5)


@pytest.mark.parametrize("cast", ["absent", "declines"])
def test_a_device_with_no_cast_is_guarded_too(box, cast):
    if cast == "declines":
        never = lambda *args, **attrs: False  # noqa: E731
        placeops.register_kernel("cast", device="box", dtypes=["float32"], supports=never)(never)
    for op, function in {"sin": np.sin, "sin_grad": lambda x, grad: np.cos(x) * grad}.items():
        placeops.register_kernel(op, device="box", dtypes=["float32"])(
            lambda ctx, *arrays, function=function: Boxed(function(*(x.data for x in arrays)))
        )
    host = randn(4, 5)
    x, ones = to_place(host, "box"), to_place(np.ones_like(host), "box")
    pullback = vjp("sin", x)[1]
    np.testing.assert_allclose(to_numpy(pullback(ones).x_grad), np.cos(host), rtol=1e-6)
    x.data[:] = 0
    with pytest.raises(InvalidArgumentError, match=f"sin: x {CHANGED}"):
        pullback(ones)
    with placeops.trace() as trace:  # the caller cannot change what vjp itself has uploaded
        vjp("sin", host, place="box")[1](ones)
    assert [event.name for event in trace.events].count("copy") == 1


def overwrite(array, source):
    if isinstance(array, placeops.npu.NpuTensor):
        NpuOpRunner("Abs", [source], [array]).run()
    else:
        array[...] = source
