"""A kernel that wrongly says `is_recordable` would replay stale results, and raise nothing."""

import numpy as np
import pytest

from placeops import get_op, list_kernels, place_of, run_op
from placeops.kernels.cpu.tuned.runtime.recording import Recording, launches_of, record
from placeops.registry import Context, Staged, check_call
from placeops.testing.samples import Sample, build_sample, cases_for
from tests.support import randn

TUNED = {
    (kernel.op, kernel.dtype): kernel
    for kernel in list_kernels(device="cpu")
    if ".tuned." in str(kernel.function)
}
NHWC = {"data_format": "NHWC", "paddings": (1, 1)}
LARGER = {
    "conv2d": [
        ([(1, 14, 14, 64), (16, 64, 3, 3)], NHWC),
        ([(1, 5, 6, 20), (20, 1, 3, 3)], NHWC | {"groups": 20}),
    ],
    "reduce_sum": [([(300, 5, 700)], {"axes": (0, 2)})],
    "layer_norm": [([(1, 300_000), (300_000,), (300_000,)], {"begin_norm_axis": 1})],
}
"""Calls that reach methods which the ops' own cases are too small for."""


def staged(kernel, sample):
    """The kernel's StagedCall for the first output, and that output's meta."""
    call = check_call(sample.op, (), {**sample.inputs, **sample.attrs})[0]
    op, metas, out = call.op, call.op.grouped(call.inputs), call.outputs[0]
    if out is None or not kernel.supports(*metas, **call.attrs):
        return None, None
    ctx = Context(place_of(np.empty(0)), op.pack([out] + [None] * len(op.outputs[1:])), run_op)
    return kernel.load().staged(ctx, *metas, **call.attrs), out


def other_values(x):
    """Reordered, and then values at which kernels change their method."""
    yield np.roll(x, 1)
    if x.dtype.kind not in "iub":
        spiked, infinite = x.copy(), x.copy()
        spiked.flat[x.size // 2 :: x.size + 1], infinite.flat[:1] = 60_000, np.inf
        yield from (spiked, infinite, np.full_like(x, 1e308 if x.dtype == "float64" else 60_000))


def assert_relaunches_follow_the_inputs(call, meta, sample):
    op, out = sample.op, np.empty(meta.shape, meta.dtype)
    arrays = {name: np.array(x, order="C") for name, x in sample.inputs.items()}
    inputs = op.grouped([arrays.get(name) for name in op.input_names])
    recording = Recording.of(launches_of(call.write, [*inputs, out]))
    for name, x in arrays.items():
        for values in other_values(x.copy()):
            x[...] = values
            out.reshape(-1).view(np.uint8)[:] = 0x55
            recording.replay()
            expected = op.unpack(call.run(*inputs))[op.output_names[0]]
            assert out.tobytes() == expected.tobytes(), f"stale after a change of {name}"
        x[...] = sample.inputs[name]


def larger_samples(name, dtype):
    for shapes, attrs in LARGER.get(name, ()):
        yield Sample.of(f"placeops::{name}", *(randn(*x, dtype=dtype) for x in shapes), **attrs)


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "dtype"), [x for x in TUNED if x[1] != "bfloat16"])
def test_a_recordable_kernel_follows_its_inputs(name, dtype):
    kernel, op = TUNED[name, dtype], get_op(f"placeops::{name}")
    if not isinstance(kernel.load(), Staged):
        return
    cases = (case for case in cases_for(op, dtype) if case.kind != "invalid")
    for sample in (*(build_sample(op, x, dtype) for x in cases), *larger_samples(name, dtype)):
        call, meta = staged(kernel, sample)
        if call and call.is_recordable:
            assert_relaunches_follow_the_inputs(call, meta, sample)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Sample.of("gather", randn(5, 3), np.arange(4)),
        lambda: next(larger_samples("conv2d", "float32")),
    ],
    ids=["indices checked in NumPy", "a tile that is declined"],
)
def test_a_kernel_that_is_not_recordable_would_be_caught(make):
    sample = make()
    call, meta = staged(TUNED[sample.op.name, sample.dtype.name], sample)
    assert not call.is_recordable
    with pytest.raises(AssertionError, match="stale"):
        assert_relaunches_follow_the_inputs(call, meta, sample)


def test_a_call_that_interrupts_a_recording_is_not_repeated():
    sample = Sample.of("exp", x := randn(40))
    call, results = staged(TUNED["exp", "float32"], sample)[0], []

    def interrupted(x, out):
        results.append(run_op("exp", x))
        call.write(x, out)

    recording = Recording.of(record(interrupted, [x, np.empty_like(x)], is_recordable=True))
    results[0][:] = 0
    recording.replay()
    assert not results[0].any()
