"""Each built-in op does what its traits say, since the passes take them on trust."""

from dataclasses import replace

import numpy as np
import pytest

import placeops
from placeops import AxesAttr, AxisAttr, InvalidArgumentError, LayoutAttr, Trait, capture, run_op
from placeops.opdefs.casekit import elementwise
from placeops.testing import assert_matches
from placeops.testing.samples import build_sample, cases_for
from tests.support import randn

OPS = [op for op in map(placeops.get_op, placeops.list_ops()) if op.builtin]


def each_of(ops):
    return pytest.mark.parametrize("op", list(ops), ids=lambda op: op.name)


def each_with(trait):
    return each_of(op for op in OPS if trait in op.traits)


def samples(op):
    dtype = "float64" if "float64" in op.dtypes else op.dtypes[-1]
    cases = [case for case in cases_for(op, dtype) if case.kind in ("ordinary", "ragged")]
    assert cases
    return [build_sample(op, case, dtype).canonical() for case in cases]


def run(sample, change=lambda x: x, **attrs):
    inputs = {name: change(x) for name, x in sample.inputs.items()}
    return replace(sample, inputs=inputs, attrs={**sample.attrs, **attrs}).run(
        variant=sample.oracle
    )


def named_axes(sample):
    """The name of its axis attribute, and the axes that it names."""
    (name,) = (x.name for x in sample.op.attrs if isinstance(x, AxisAttr | AxesAttr))
    value, rank = sample.attrs[name], next(iter(sample.inputs.values())).ndim
    return name, range(rank) if value is None else np.atleast_1d(value).tolist()


@each_of(OPS)
@pytest.mark.thorough
def test_pure(op):
    assert Trait.PURE in op.traits
    sample = samples(op)[0]
    np.testing.assert_equal(run(sample), run(sample))


@each_with(Trait.ELEMENTWISE)
def test_an_elementwise_op_commutes_with_broadcasting_and_shuffling(op):
    for sample in samples(op):
        shape = np.broadcast_shapes(*(x.shape for x in sample.inputs.values()))
        size = int(np.prod(shape))
        some = np.random.default_rng(0).permutation(size)[: size // 2 + 1]
        found = run(sample, lambda x: np.broadcast_to(x, shape).ravel()[some])["out"]  # noqa: B023
        whole = run(sample)["out"]
        assert whole.shape == shape
        np.testing.assert_array_equal(found, whole.ravel()[some])


@each_with(Trait.VIEW)
def test_a_view_is_an_index_map(op):
    for sample in samples(op):
        (x,) = sample.inputs.values()
        positions = run(sample, lambda x: np.arange(x.size, dtype=x.dtype).reshape(x.shape))["out"]
        np.testing.assert_array_equal(run(sample)["out"], x.ravel()[positions.astype(int)])


@each_with(Trait.REDUCTION)
def test_a_reduction_makes_each_result_from_its_own_terms(op):
    for sample in samples(op):
        (x,), axes = sample.inputs.values(), named_axes(sample)[1]
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        last = tuple(slice(None if axis in axes else -1, None) for axis in range(x.ndim))
        alone = run(sample, lambda x: x[last])["out"]  # noqa: B023
        np.testing.assert_allclose(
            alone.item(), run(sample)["out"].reshape(kept)[last].item(), 1e-12
        )


@each_with(Trait.ALONG_AXES)
def test_an_op_along_axes_commutes_with_a_transpose(op):
    for sample in samples(op):
        (name, axes), rank = named_axes(sample), next(iter(sample.inputs.values())).ndim
        mirrored = [rank - 1 - axis for axis in axes]
        value = mirrored[0] if isinstance(sample.attrs[name], int) else mirrored
        found = run(sample, np.transpose, **{name: value})
        assert_matches(sample, {name: x.T for name, x in found.items()})


@each_of(op for op in OPS if not op.forward and any(isinstance(x, LayoutAttr) for x in op.attrs))
def test_a_layout_moves_the_channels_of_the_first_input_and_output(op):
    (name,) = (x.name for x in op.attrs if isinstance(x, LayoutAttr))
    sample = next(x for x in samples(op) if x.attrs[name] == "NCHW" and x.inputs[op.key].ndim == 4)
    images = {op.input_names[0], "residual_data", "residual"}
    inputs = {k: np.moveaxis(x, 1, -1) if k in images else x for k, x in sample.inputs.items()}
    found, first = run(replace(sample, inputs=inputs), **{name: "NHWC"}), op.output_names[0]
    assert_matches(sample, found | {first: np.moveaxis(found[first], -1, 1)})


@pytest.mark.parametrize(("traits", "calls"), [(Trait.NONE, 2), (Trait.PURE, 1)])
def test_only_the_calls_of_a_pure_op_are_merged(scratch_registry, traits, calls):
    placeops.register_op("mine", **elementwise("x"), traits=traits)
    made = []
    placeops.register_kernel("mine", device="cpu", dtypes=["float32"])(
        lambda ctx, x: made.append(x) or x + 1
    )
    capture(lambda x: run_op("mine", x) * run_op("mine", x))(randn(3))
    assert len(made) == calls


@pytest.mark.parametrize("traits", ["pure", Trait.REDUCTION, Trait.ALONG_AXES])
def test_traits_that_cannot_hold_are_refused(scratch_registry, traits):
    with pytest.raises(InvalidArgumentError, match=r"mine: .*trait"):
        placeops.register_op("mine", **elementwise("x"), traits=traits)


def test_only_what_comes_with_placeops_is_builtin(box):
    shipped = placeops.list_kernels("softmax", "cpu")
    assert all(kernel.builtin for kernel in shipped)
    register = placeops.register_kernel("softmax", device="cpu", dtypes=["float32"], name="mine")
    register(shipped[0].function)
    assert [x.name for x in placeops.list_kernels("softmax", "cpu") if not x.builtin] == ["mine"]
    placeops.register_composite("sqrt", dtypes=["float32"])(lambda ctx, x: x**0.5)
    assert [x.name for x in placeops.list_kernels("sqrt", "cpu") if not x.builtin] == ["composite"]
    assert not placeops.register_op("mine", **elementwise("x")).builtin
    backends = [placeops.registry.get_backend(name) for name in ("cpu", "gpu", "npu", "box")]
    assert [each.builtin for each in backends] == [True, True, True, False]
