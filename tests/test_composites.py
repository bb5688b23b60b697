"""Which devices get a composite, and what each needs."""

import numpy as np
import pytest

import placeops
from placeops import (
    KernelError,
    NotFoundError,
    explain,
    list_kernels,
    register_composite,
    register_kernel,
    run_op,
)
from placeops.opdefs.casekit import elementwise
from placeops.testing.samples import build_sample
from tests.support import OPS, Boxed, randn

COMPOSITES = [op for op in OPS if op not in ("eigvalsh", "embedding_grad")]


def lend(primitive, dtype="float32"):
    @register_kernel(primitive, device="box", dtypes=[dtype])
    def kernel(ctx, *inputs, **attrs):
        return Boxed(run_op(primitive, *(each.data for each in inputs), **attrs))


def test_a_device_gains_ops_as_it_gains_primitives(box):
    a = randn(2, 2)
    lacking = "lacks matmul for float32"
    assert lacking in explain("mul_grad", a, a, a, place="box")
    with pytest.raises(NotFoundError, match=lacking):
        run_op("mul_grad", a, a, a, place="box")
    for primitive in ("full_like", "matmul", "reshape"):
        lend(primitive)
    assert [kernel.name for kernel in list_kernels("mul", "box")] == ["default", "composite"]
    np.testing.assert_array_equal(run_op("mul_grad", a, a, a, place="box").y_grad.data, a.T @ a)

    half = np.float16(a)
    assert "lacks cast for float16; cast for float32" in explain("mul", half, half, place="box")
    lend("cast", "float16")
    lend("cast")
    assert run_op("mul", half, half, place="box").dtype == np.float16


def test_any_kernel_of_the_device_outranks_a_composite(scratch_registry):
    register_kernel("mul", device="npu", dtypes=["float32"], name="own", priority=-(10**6))(print)
    names = [kernel.name for kernel in list_kernels("mul", "npu") if kernel.dtype == "float32"]
    assert names == ["own", "composite"]


def test_a_user_s_op_can_have_an_eager_composite(place, scratch_registry):
    schema = {"inputs": [placeops.Input("x")], "outputs": [placeops.Output("out")]}
    placeops.register_op("square", **schema, dtypes=["float32"], infer_shape=lambda x: x)
    register = register_composite("square", dtypes=["float32"], needs=[("multiply", "float32")])
    register(lambda ctx, x: ctx.run_op("multiply", x, x))
    assert placeops.to_numpy(run_op("square", np.float32([3]), place=place)) == 9
    with pytest.raises(placeops.InvalidArgumentError, match="already has a composite"):
        register(print)


def test_needs_are_followed_through_other_composites(box):
    placeops.register_op("inner", **elementwise("x"), composite=lambda x: x.exp() * x)
    placeops.register_op("outer", **elementwise("x"))
    register_composite("outer")(lambda ctx, x: ctx.run_op("inner", x).sqrt())
    lend("exp")
    assert "box lacks multiply, sqrt for float32" in explain("outer", randn(2), place="box")
    assert list_kernels("outer", "box") == []
    lend("multiply"), lend("sqrt")
    assert [each.dtype for each in list_kernels("outer", "box")] == ["float32"]
    expected = run_op("sqrt", run_op("exp", np.float32([1])))
    assert run_op("outer", np.float32([1]), place="box").data == expected


def test_composites_that_need_each_other_are_missing_and_do_not_loop(scratch_registry):
    placeops.register_op("ping", **elementwise("x"), composite=lambda x: run_op("pong", x))
    placeops.register_op("pong", **elementwise("x"), composite=lambda x: run_op("ping", x))
    assert list_kernels("ping", "cpu") == []
    with pytest.raises(NotFoundError, match="cpu lacks ping"):
        run_op("ping", randn(2))


@pytest.mark.parametrize(
    ("formula", "words"), [(lambda x: x.sum(), "the shape"), (lambda x: "x", "as a Tensor")]
)
def test_a_composite_is_held_to_infer_shape(scratch_registry, formula, words):
    placeops.register_op("mine", **elementwise("x"), composite=formula)
    with pytest.raises(KernelError, match=words):
        run_op("mine", randn(2))


@pytest.mark.parametrize("name", OPS)
def test_nothing_is_copied_in_the_middle_of_an_op(place, name):
    op = placeops.get_op(name)
    sample = build_sample(op, op.cases[0], "float32")
    inputs = {key: placeops.to_place(array, place) for key, array in sample.inputs.items()}
    with placeops.trace() as trace:
        run_op(name, **inputs, **sample.attrs, variant="composite" if name in COMPOSITES else None)
    assert {event.place for _, event in trace.walk()} == {place}


def test_a_composite_that_cannot_be_traced_spoils_only_its_own_calls(scratch_registry):
    placeops.register_op("oops", **elementwise("x"), composite=lambda x: x if x.sum() > 0 else -x)
    assert list_kernels("oops", "cpu")
    with pytest.raises(placeops.InvalidArgumentError, match=r"oops: .* symbolic tensor"):
        run_op("oops", randn(2))
