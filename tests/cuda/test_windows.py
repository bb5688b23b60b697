"""Convolution, pooling and interpolation in CUDA: their values, launches and machine code."""

import numpy as np
import pytest

from benchmarks.gpu_workloads import MOST_SCRATCH_BYTES
from placeops import TensorMeta
from placeops.opdefs.common.windows import in_format
from tests.cuda import emulator, window_checks
from tests.cuda.machine_code import assert_compiles_cleanly
from tests.cuda.schedules import (
    gradient_call,
    infer_call,
    launches_of,
    products_of,
    schedule_of,
    scratch_bytes,
)

NHWC, PADDED = {"data_format": "NHWC"}, {"paddings": (1, 1)}


def schedules(op, shapes, dtype="float16", **attrs):
    """Of the op and of its gradient."""
    call = infer_call(op, [TensorMeta(shape, dtype) for shape in shapes], attrs)
    return schedule_of(call), *([schedule_of(gradient_call(call))] if call.op.gradient else [])


def sources(dtype):
    found = []
    for layout in window_checks.FORMATS:
        x, attrs = in_format((8, 64, 28, 28), layout), {"data_format": layout}
        found += schedules("conv2d", [x, (64, 64, 3, 3)], dtype, **attrs, **PADDED)
        found += schedules("conv2d", [x, (64, 1, 3, 3)], dtype, **attrs, groups=64)
        found += schedules("pool2d", [x], dtype, **attrs, kernel_size=(3, 3))
        found += schedules("bilinear_interp", [x], dtype, **attrs, scale=2)
    found += schedules("nearest_interp", [x], dtype, **attrs, scale=2)
    for groups in (1, 64):
        shapes, own = [x, (64, 64 // groups, 3, 3), (64,)], {"groups": groups, "activation": "gelu"}
        found += schedules("fused_conv2d_add_act", shapes, dtype, **attrs, **own)
    return {launch.source for each in found for launch in launches_of(each)}


@pytest.mark.places("gpu", emulator.PLACE)
@pytest.mark.parametrize("check", window_checks.ANYWHERE)
def test_anywhere(place, check):
    check(place)


@pytest.mark.slow_on(emulator.PLACE)
@pytest.mark.places("gpu", emulator.PLACE)
@pytest.mark.parametrize("check", window_checks.ON_A_GPU)
def test_at_length(place, check):
    check(place)


@pytest.mark.thorough
def test_the_paths_launch_every_kernel_in_the_opposite_schedule(emulated, monkeypatch):
    monkeypatch.setattr(emulator.settings, "reversed", True)
    monkeypatch.setattr(emulator.settings, "launches", [])
    for check in window_checks.PATHS:
        check(emulated)
    every = {name for x in sources("float16") if not x.generated for name in x.kernels()}
    assert every <= set(emulator.settings.launches)


@pytest.mark.parametrize("layout", window_checks.FORMATS)
@pytest.mark.parametrize(("size", "taps"), [(7, 3), (14, 1), (14, 3), (56, 3)])
def test_products_go_across_the_batch(emulated, layout, size, taps):
    x, attrs = in_format((64, 64, size, size), layout), {"paddings": (taps // 2,) * 2}
    for schedule in schedules("conv2d", [x, (64, 64, taps, taps)], data_format=layout, **attrs):
        assert 1 <= len(products := products_of(schedule)) <= 2
        assert all(
            max(each.sizes) % (64 * size) == 0 or 64 * size in each.sizes for each in products
        )


@pytest.mark.parametrize(("x", "attrs"), [((8, 14, 14, 64), NHWC), ((8, 64, 56, 56), {})])
def test_a_pointwise_convolution_copies_nothing(emulated, x, attrs):
    forward, _ = schedules("conv2d", [x, (32, 64, 1, 1)], **attrs)
    assert (len(forward.steps), len(products_of(forward))) == (1, 1)


def test_shared_lines_copy_x_three_times_and_not_nine(emulated):
    forward, _ = schedules("conv2d", [(8, 56, 56, 64), (64, 64, 3, 3)], **NHWC, **PADDED)
    (patches,) = (x.buffers[1] for x in launches_of(forward) if x.kernel.startswith("patches"))
    assert 3 < patches.size / forward.inputs[0].size < 3.2


def test_a_depthwise_convolution_and_its_gradient_call_no_product(emulated):
    for schedule in schedules("conv2d", [(64, 144, 56, 56), (144, 1, 3, 3)], groups=144):
        assert not products_of(schedule)
        assert len(schedule.steps) <= 3


def test_windows_side_by_side_are_one_product_in_the_transpose(emulated):
    shapes = (64, 14, 14, 768), (768, 3, 16, 16)
    forward, _ = schedules("conv2d_transpose", shapes, strides=(16, 16), **NHWC)
    assert len(products_of(forward)) == 1


@pytest.mark.thorough
def test_scratch_is_bounded_at_any_size(emulated):
    """But for the copies of the filter."""
    rng = np.random.default_rng(0)
    for _ in range(60):
        channels, filters = (int(rng.choice([3, 32, 200, 1024])) for _ in range(2))
        taps, stride, layout = int(rng.choice([1, 3, 7])), int(rng.choice([1, 2])), rng.integers(2)
        sizes = [(7, 7), (56, 56), (300, 500), (1, 100_000)][rng.integers(4)]
        batch, layout = (
            1 + 2**28 // (max(channels, filters) * sizes[0] * sizes[1]),
            window_checks.FORMATS[layout],
        )
        shapes = in_format((batch, channels, *sizes), layout), (filters, channels, taps, taps)
        attrs = {"strides": (stride,) * 2, "paddings": (taps // 2,) * 2, "data_format": layout}
        for each in schedules("conv2d", shapes, str(rng.choice(["float16", "float32"])), **attrs):
            copies = 8 * each.inputs[1].size
            assert scratch_bytes(each) <= MOST_SCRATCH_BYTES + copies, (shapes, attrs)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "dtype",
    [
        "bfloat16",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("float16", "float32", "float64")),
    ],
)
def test_instances_compile_cleanly(nvrtc, dtype, architecture):
    for source in sources(dtype):
        assert_compiles_cleanly(source, architecture, float64_in=["interpolation_taps"])
