"""Each op's split rule gives the one-machine result, and a wrong rule gives an error."""

import zlib

import numpy as np
import pytest

import placeops
from placeops import Gradient, Input, InvalidArgumentError, KernelError, Output, Split
from placeops.testing import assert_matches
from placeops.testing.samples import build_sample, cases_for
from tests.support import OPS, randn

SPLITTING = [name for name in placeops.list_ops() if placeops.get_op(name).split]


def cut_anywhere(da, array, rng):
    """Up to three chunks on each of up to three axes, some of them empty."""
    cut = rng.permutation(array.ndim)[:3]
    points = [rng.integers(n + 1, size=2 * (axis in cut)) for axis, n in enumerate(array.shape)]
    chunks = [np.diff([0, *sorted(each), n]) for each, n in zip(points, array.shape, strict=True)]
    return da.from_array(array, tuple(tuple(map(int, sizes)) for sizes in chunks))


def refusal(lazy, sample, inputs):
    """What InferShape can see is refused at once, and a bad value when its chunk runs."""
    try:
        sample.infer()
    except InvalidArgumentError:
        with pytest.raises(InvalidArgumentError) as caught:
            lazy.run_op(sample.op, **inputs, **sample.attrs)
    else:
        result = lazy.run_op(sample.op, **inputs, **sample.attrs)
        with pytest.raises(InvalidArgumentError) as caught:
            sample.op.unpack(result)[sample.op.output_names[-1]].compute(scheduler="sync")
    return str(caught.value)


def test_which_ops_split():
    assert set(OPS) - set(SPLITTING) == {"spectral_norm", "spectral_norm_grad"}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [x if x in OPS else pytest.param(x, marks=pytest.mark.slow) for x in SPLITTING]
)
def test_the_ops_own_cases(dask, da, lazy, name):
    op = placeops.get_op(name)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    # The narrowest dtype has the most to lose in a sum, and float64 shows the smallest slip.
    for dtype in dict.fromkeys([op.dtypes[0], op.dtypes[-1]]):
        for case in cases_for(op, dtype):
            sample = build_sample(op, case, dtype)
            inputs = {key: cut_anywhere(da, x, rng) for key, x in sample.inputs.items()}
            if case.kind == "invalid":
                assert case.error in refusal(lazy, sample, inputs)
                continue
            result = sample.op.unpack(
                lazy.run_op(sample.op, **inputs, **sample.attrs, variant=sample.oracle)
            )
            declared = {
                key: x if x is None else placeops.TensorMeta.of(x) for key, x in result.items()
            }
            assert declared == sample.infer(), case.name
            (computed,) = dask.compute(result, scheduler="sync")
            assert_matches(sample, computed)


@pytest.fixture
def define(scratch_registry):
    """Registers `twice`, which maps x to 2x whatever rule it is given."""

    def register(split):
        placeops.register_op(
            "twice",
            inputs=[Input("x")],
            outputs=[Output("out")],
            dtypes=["float32"],
            infer_shape=lambda x: x.shape,
            split=split,
        )
        placeops.register_kernel("twice", device="cpu", dtypes=["float32"])(lambda ctx, x: 2 * x)

    return register


@pytest.mark.parametrize(
    ("split", "words"),
    [
        ({"x": ["i"], "out": ["i"]}, "must return a Split"),
        (Split({"X": ["i"], "out": ["i"]}), "use x, out"),
        (Split({"x": ["i"]}, sums=["x"]), "use out"),
        (Split({"x": "ij", "out": "ij"}), "a list of at most one label per axis"),
        (Split({"x": range(3), "out": range(3)}), "a list of at most one label per axis"),
        (Split({"x": ["i", "i"], "out": ["i"]}), "two axes of x"),
        (Split({"out": ["i"]}), "but no input"),
        (Split({"x": ["i", "j"], "out": ["j", "i"]}), "sizes 6 and 4"),
        (Split({"x": ["i", "j"], "out": ["i"]}), "must label out with 'j', or name it in sums"),
    ],
)
def test_a_faulty_rule_is_refused_at_once(da, lazy, define, split, words):
    define(lambda x: split)
    with pytest.raises(KernelError, match=f"twice: its split rule .*{words}"):
        lazy.run_op("twice", da.from_array(randn(4, 6), 2))


def test_a_false_sum_is_refused_by_the_piece(da, lazy, define):
    define(lambda x: Split({"x": ["i"]}, sums=["out"]))
    with pytest.raises(KernelError, match=r"promises a piece of out with shape \(4, 6\)"):
        lazy.run_op("twice", da.from_array(randn(4, 6), 2)).compute(scheduler="sync")


def test_a_rule_must_be_a_function(define):
    with pytest.raises(InvalidArgumentError, match="split must be a function"):
        define(Split({}))


@pytest.fixture
def total(scratch_registry):
    """Registers sum(x), whose gradient kernel insists that `out` is the sum of the x it sees."""

    def register(dtype, **gradient):
        placeops.register_op(
            "total",
            inputs=[Input("x")],
            outputs=[Output("out")],
            dtypes=[dtype],
            infer_shape=lambda x: (),
            split=lambda x: Split({"x": ["i"]}, sums=["out"]),
            gradient=Gradient(of=["out"], wrt=["x"], **gradient),
        )
        on_cpu = {"device": "cpu", "dtypes": [dtype]}
        placeops.register_kernel("total", **on_cpu)(lambda ctx, x: np.asarray(x.sum()))
        placeops.register_kernel("total_grad", **on_cpu)(
            lambda ctx, x, out, out_grad: np.full_like(x, out_grad * out / x.sum())
        )

    return register


def test_a_gradient_that_reads_a_sum_gets_its_terms_whole(da, lazy, total):
    total("float32", reads=["x", "out"])
    out, pullback = lazy.vjp("total", da.arange(8, dtype="float32", chunks=2))
    assert out.compute(scheduler="sync") == 28
    np.testing.assert_array_equal(pullback(3).x_grad.compute(scheduler="sync"), np.full(8, 3))


def test_a_gradient_with_no_rule_has_no_vjp(da, lazy, total):
    total("float32", reads=["out"], infer_shape=lambda out, out_grad: (8,))
    with pytest.raises(InvalidArgumentError, match="total_grad cannot be split"):
        lazy.vjp("total", da.ones(8, dtype="float32", chunks=2))


def test_partial_sums_are_never_taken_in_16_bits(da, lazy, total):
    total("float16", reads=["x", "out"])
    with pytest.raises(InvalidArgumentError, match="cannot give it in float32"):
        lazy.run_op("total", da.ones(8, dtype="float16", chunks=2))
    assert lazy.run_op("total", da.ones(8, dtype="float16", chunks=8)).compute() == 8
