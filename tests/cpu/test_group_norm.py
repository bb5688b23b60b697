"""The tuned group_norm on sizes that reach each of its loops and schedules."""

import tracemalloc

import numpy as np
import pytest

from placeops import run_op, vjp
from placeops.registry import as_dtype
from tests.support import FLOATS, checked, checked_gradient, randn


def check_both_ways(x, groups, layout):
    channels = x.shape[1 if layout == "NCHW" else -1]
    inputs = [x, randn(channels, dtype=x.dtype), randn(channels, dtype=x.dtype, seed=1)]
    attrs = {"groups": groups, "data_layout": layout}
    checked("group_norm", *inputs, variant="default", **attrs)
    checked_gradient("group_norm", inputs, randn(*x.shape, dtype=x.dtype, seed=2), **attrs)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_every_tail_length(dtype, layout):
    for size in range(1, 36):
        check_both_ways(randn(2, 6, size, dtype=dtype), 1, layout)
        check_both_ways(randn(2, size, 6, dtype=dtype), 1, layout)


@pytest.mark.parametrize("count", [2, 7])
@pytest.mark.parametrize(
    ("shape", "groups", "layout"),
    [
        ((5, 12, 67, 71), 4, "NCHW"),
        ((1, 3, 301, 307), 1, "NCHW"),
        ((1, 2, 301, 307), 2, "NCHW"),
        ((1, 70_001, 3), 1, "NCHW"),
        ((2, 150_003), 3, "NCHW"),
        ((3001, 70), 10, "NCHW"),
        ((203, 70, 13), 10, "NCHW"),
        ((1, 301, 307, 3), 1, "NHWC"),
        ((3, 41, 43, 70), 10, "NHWC"),
        ((37, 9, 9, 96), 32, "NHWC"),
        ((1, 3, 70_001), 1, "NHWC"),
    ],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_threaded_schedules(threads, count, shape, groups, layout, dtype):
    threads(count)
    check_both_ways(randn(*shape, dtype=dtype) + as_dtype(dtype).type(8), groups, layout)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_an_outlier_anywhere_costs_no_accuracy(layout):
    """Some of these positions are the ones that the shift is sampled from."""
    x = randn(400, 2, 200) + 100
    x.reshape(400, 400)[np.diag_indices(400)] = 1e5
    check_both_ways(x if layout == "NCHW" else x.swapaxes(1, 2), 1, layout)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_rounding_is_to_nearest_even(dtype):
    """With a zero scale, y is the float32 bias rounded: ties, subnormals, overflow and NaN."""
    upper = np.arange(2**16, dtype=np.uint32) << 16
    lower = np.uint32([0, 1, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    bias = (upper[:, None] | lower).ravel().view(np.float32)
    y = run_op(
        "group_norm", randn(1, bias.size, dtype=dtype), np.zeros_like(bias), bias, groups=1
    ).y
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(np.float32(y[0]), np.float32(bias.astype(y.dtype)))


def test_scratch_memory_does_not_grow_with_the_threads(threads):
    x, peaks = randn(1, 2**18), []
    for count in (1, 16):
        threads(count)
        pullback = vjp("group_norm", x, groups=1)[1]
        pullback(x)
        tracemalloc.start()
        pullback(x)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]
