"""The mathematics of normalisation, on contiguous runs of elements.

Statistics take one pass: sums of d = x - shift and d², where the shift is a sample's mean.
Then variance = mean(d²) - mean(d)², which is sound only if the shift lies within a couple of
standard deviations of the mean. `settle` checks that, and starts again for a group that fails.

A parameter of a run may be an array as long as the run, or one scalar for all of it.
"""

import math
from typing import Any

import numpy as np

from .jit import In, Out, helper, inlined
from .simd import LANES, largest, load, load_or, maximum, read, rounded, store, total, zeros

BLOCK = 64 * LANES
"""Elements summed in the working precision before the sum moves to float64."""

_SAMPLES = 8
# Points of a low-discrepancy sequence in the unit square, so no period in the data aliases them.
_SAMPLE_ROWS = (np.arange(_SAMPLES) + 0.5) / _SAMPLES
_SAMPLE_COLUMNS = (np.arange(_SAMPLES) * 0.6180339887 + 0.31) % 1


@inlined
def sample_shift(x: In, rows: int, stride: int, length: int) -> Any:
    """A cheap estimate of the mean of `rows` runs, `stride` apart. Exact if they are constant."""
    first = read(x, 0)
    offsets = rounded(0, x)
    for k in range(_SAMPLES):
        at = int(_SAMPLE_ROWS[k] * rows) * stride + int(_SAMPLE_COLUMNS[k] * length)
        offsets += read(x, at) - first
    return first + offsets * rounded(1 / _SAMPLES, x)


@inlined
def shifted_sums(x: In, shift: Any, unit: Any) -> tuple[float, float]:
    """Σd and Σd², for d = (x - shift) * unit."""
    linear = square = 0.0
    for start in range(0, x.size, BLOCK):
        linears = squares = zeros(x)
        for at in range(start, min(start + BLOCK, x.size), LANES):
            d = (load_or(x, at, shift) - shift) * unit
            linears += d
            squares += d * d
        linear += total(linears)
        square += total(squares)
    return linear, square


@helper
def _careful_moments(x: In, rows: int, stride: int, length: int) -> tuple[Any, float, float]:
    """Shift, mean(d) and variance in three passes, scaled so that no square leaves the range."""
    shift = read(x, 0)
    peaks = poison = zeros(x)
    for row in range(rows):
        run = x[row * stride : row * stride + length]
        for at in range(0, length, LANES):
            d = load_or(run, at, shift) - shift
            peaks = maximum(peaks, abs(d))
            poison += d * 0
    if total(poison) != 0:
        return shift, math.nan, math.nan
    unit = rounded(1 / max(largest(peaks), np.finfo(shift).tiny), x)
    offset = variance = 0.0
    for _ in range(2):
        shift = rounded(shift + offset, x)
        linear = square = 0.0
        for row in range(rows):
            sums = shifted_sums(x[row * stride : row * stride + length], shift, unit)
            linear += sums[0] / (rows * length)
            square += sums[1] / (rows * length)
        offset, variance = linear / unit, max(square - linear * linear, 0.0) / unit / unit
    return shift, offset, variance


@inlined
def settle(
    x: In, rows: int, stride: int, length: int, shift: Any, linear: float, square: float, epsilon: float
) -> tuple[Any, Any, Any, float]:
    """From a group's shifted sums: its rounded mean, rstd, offset and variance.

    The normalised x is (x - mean) * rstd + offset, where offset makes up for the mean's rounding.
    """
    weight = 1 / (rows * length)
    offset, square = linear * weight, square * weight
    variance = square - offset * offset
    underflows = variance + epsilon < np.finfo(shift).tiny * 2.0**24
    if underflows or not square <= 4 * variance < math.inf:
        shift, offset, variance = _careful_moments(x, rows, stride, length)
    mean = rounded(shift + offset, x)
    rstd = 1 / math.sqrt(variance + epsilon)
    residual = (np.float64(mean) - shift) - offset
    return mean, rounded(rstd, x), rounded(residual * rstd, x), variance


@inlined
def normalise(x: In, y: Out, mean: Any, rstd: Any, offset: Any, scale: Any, bias: Any) -> None:
    for at in range(0, x.size, LANES):
        xn = (load(x, at) - load(mean, at)) * load(rstd, at) + load(offset, at)
        store(y, at, xn * load(scale, at) + load(bias, at))


@inlined
def gradient_sums(x: In, y_grad: In, mean: Any, rstd: Any, scale: Any) -> tuple[float, float, float]:
    """Σe, Σg and Σge, for e = (x - mean) * rstd with the saved mean, and g = y_grad * scale."""
    e_sum = g_sum = ge_sum = 0.0
    for start in range(0, x.size, BLOCK):
        es = gs = ges = zeros(x)
        for at in range(start, min(start + BLOCK, x.size), LANES):
            e = (load_or(x, at, mean) - mean) * rstd
            g = load(y_grad, at) * load(scale, at)
            es += e
            gs += g
            ges += g * e
        e_sum += total(es)
        g_sum += total(gs)
        ge_sum += total(ges)
    return e_sum, g_sum, ge_sum


@inlined
def gradient_means(x: In, count: int, e_sum: float, g_sum: float, ge_sum: float) -> tuple[Any, Any, Any]:
    """offset, mean(g) and mean(g * xn), where xn = e + offset is centred again."""
    weight = 1 / count
    offset, g_mean = -e_sum * weight, g_sum * weight
    return rounded(offset, x), rounded(g_mean, x), rounded(ge_sum * weight + offset * g_mean, x)
