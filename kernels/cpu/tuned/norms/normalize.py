"""The mathematics of normalization, on contiguous runs of elements.

Statistics take one pass: sums of d = x - shift and d², where the shift is a sample's mean.
Then variance = mean(d²) - mean(d)², which is sound only if the shift lies within a couple of
standard deviations of the mean. `finish_moments` checks that, and redoes a group that fails.

A parameter of a run may be an array as long as the run, or one scalar for all of it.
"""

import math
from typing import Any, TypeAlias

import numpy as np

from ..activations.functions import silu_of
from ..runtime.jit import In, Out, helper, inlined
from ..vector.loops import BLOCK, PREFETCH_DISTANCE, over_vectors
from ..vector.simd import (
    advance,
    horizontal_max,
    horizontal_sum,
    load,
    mask_tail,
    maximum,
    prefetch,
    read,
    rounded,
    zeros,
)
from ..vector.streaming import store_output

Mode: TypeAlias = tuple[bool, bool]
"""Whether the result goes through silu, and whether it is streamed."""

_SAMPLES = 8
# A low-discrepancy sequence in the unit square, in fixed point. No period in the data aliases it.
_SAMPLE_ROWS = ((np.arange(_SAMPLES) + 0.5) / _SAMPLES * 2**16).astype(np.int64)
_SAMPLE_COLUMNS = ((np.arange(_SAMPLES) * 0.6180339887 + 0.31) % 1 * 2**16).astype(np.int64)


@inlined
def sample_shift(x: In, rows: int, stride: int, length: int) -> Any:
    """A cheap estimate of the mean of `rows` runs, `stride` apart. Exact if they are constant."""
    first = read(x, 0)
    offsets = rounded(0, x)
    for k in range(_SAMPLES):
        at = (_SAMPLE_ROWS[k] * rows >> 16) * stride + (_SAMPLE_COLUMNS[k] * length >> 16)
        offsets += read(x, at) - first
    return first + offsets * rounded(1 / _SAMPLES, x)


@over_vectors
def _running_max(at: int, count: int, peaks: Any, x: In) -> Any:
    return maximum(peaks, abs(load(x, at, count)))


@inlined
def largest_magnitude(x: In, length: int) -> Any:
    return horizontal_max(_running_max(0, length, zeros(x), x))


@over_vectors
def _add_shifted(at: int, count: int, sums: Any, x: In, shift: Any, unit: Any) -> Any:
    prefetch(x, at + PREFETCH_DISTANCE)
    d = mask_tail(load(x, at, count) * unit - shift, count)
    return sums[0] + d, sums[1] + d * d


@inlined
def shifted_sums(x: In, start: int, stop: int, shift: Any, unit: Any) -> tuple[float, float]:
    """Σd and Σd², for d = x * unit - shift."""
    linear = square = 0.0
    while start < stop:
        sums = _add_shifted(start, min(start + BLOCK, stop), (zeros(x), zeros(x)), x, shift, unit)
        linear += horizontal_sum(sums[0])
        square += horizontal_sum(sums[1])
        start += BLOCK
    return linear, square


@helper
def _rescaled_moments(
    x: In, rows: int, stride: int, length: int, epsilon: float
) -> tuple[Any, float, float, float]:
    """Shift, mean(d), variance and gain in three passes, scaled so that no square leaves the range.

    gain is NaN for a subnormal std, where the mean's own rounding spoils the deviations.
    """
    peak = tiny = np.finfo(rounded(0, x)).tiny
    for row in range(rows):
        peak = max(peak, largest_magnitude(advance(x, row * stride), length))
    unit = rounded(max(math.ldexp(1.0, -math.frexp(peak)[1]), tiny), x)
    shift, linear, square = read(x, 0) * unit, 0.0, 0.0
    for _ in range(2):
        shift = rounded(shift + linear, x)
        linear = square = 0.0
        for row in range(rows):
            sums = shifted_sums(x, row * stride, row * stride + length, shift, unit)
            linear += sums[0] / (rows * length)
            square += sums[1] / (rows * length)
    spread = max(square - linear * linear, 0.0)
    half_std = math.hypot(math.sqrt(spread) / 2 / unit, math.sqrt(epsilon) / 2)
    gain = 1 / half_std if 2 * half_std >= tiny else math.nan
    return shift / unit, linear / unit, spread / unit / unit, gain


@inlined
def finish_moments(
    x: In,
    rows: int,
    stride: int,
    length: int,
    shift: Any,
    linear: float,
    square: float,
    epsilon: float,
) -> tuple[Any, Any, Any, float]:
    """From a group's shifted sums: its rounded mean, gain = 2 / std, offset and variance.

    The normalized x is (x / 2 - mean / 2) * gain + offset. Halves cannot overflow, and offset makes
    up for the mean's rounding.
    """
    weight = 1 / (rows * length)
    offset, square = linear * weight, square * weight
    variance = square - offset * offset
    underflows = variance + epsilon < np.finfo(shift).tiny * 2.0**24
    if underflows or not square <= 4 * variance < math.inf:
        shift, offset, variance, gain = _rescaled_moments(x, rows, stride, length, epsilon)
    else:
        gain = 2 / math.sqrt(variance + epsilon)
    mean = rounded(shift + offset, x)
    residual = (np.float64(mean) - shift) - offset
    return mean, rounded(gain, x), rounded(residual / 2 * gain, x), variance


@over_vectors
def write_normalized(
    at: int, count: int, _: None, x: In, y: Out, group: Any, scale: Any, bias: Any, mode: Mode
) -> None:
    """`group` is mean / 2, gain and offset. gain * scale may be out of range, so is not formed."""
    (half_mean, gain, offset), (silu, streams) = group, mode
    centred = load(x, at, count) * rounded(0.5, x) - load(half_mean, at, count)
    xn = centred * load(gain, at, count) + offset
    result = xn * load(scale, at, count) + load(bias, at, count)
    store_output(y, at, count, silu_of(result) if silu else result, streams)


@over_vectors
def write_gradient(
    at: int,
    count: int,
    _: None,
    x: In,
    y_grad: In,
    x_grad: Out,
    mean: Any,
    rstd: Any,
    scale: Any,
    projection: Any,
    streams: bool,
) -> None:
    """x_grad = (g - mean(g) - xn * mean(g * xn)) * rstd, where `projection` is the constant
    and the slope of the two means' terms, as a function of e."""
    rstds = load(rstd, at, count)
    e = (load(x, at, count) - load(mean, at, count)) * rstds
    projected = load(projection[0], at, count) + load(projection[1], at, count) * e
    g = load(y_grad, at, count) * load(scale, at, count)
    store_output(x_grad, at, count, (g - projected) * rstds, streams)


@inlined
def projection_of(x: In, count: int, e_sum: float, g_sum: float, ge_sum: float) -> tuple[Any, Any]:
    """The offset that centres e again, so that xn = e + offset, and `write_gradient`'s projection.

    The sums are over a group, of e = (x - mean) * rstd with the saved mean, and g = y_grad * scale.
    """
    weight = 1 / count
    offset, g_mean = -e_sum * weight, g_sum * weight
    slope = ge_sum * weight + offset * g_mean
    overflowed = 0 * rounded(abs(g_sum) + abs(ge_sum), x)  # NaN, since x_grad may be finite
    return offset, (rounded(g_mean + offset * slope + overflowed, x), rounded(slope, x))
