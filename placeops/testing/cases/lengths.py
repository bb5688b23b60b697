"""The lengths at which kernels break, and values to fill tensors of those lengths."""

import math

import numpy as np

from placeops.registry import Array, Shape, is_complex, is_inexact, rounded

TILE, BLOCK, ALIGNED, SHARED_MEMORY, GRID = 131, 1031, 4224, 12_301, 65_539
LENGTHS = (TILE, BLOCK, ALIGNED, SHARED_MEMORY, GRID)
"""Just past 128, 1,024, 4,096, 48 KiB of float32, and 65,536. ALIGNED is a multiple of 128, for the
vectorized paths that an odd length never takes."""
MANY_ELEMENTS = 2**20
MAX_ELEMENTS = 2 * MANY_ELEMENTS


def resampled(values: Array, shape: Shape, rng: np.random.Generator) -> Array:
    """New values, distributed as these are and within their range. Whole numbers stay whole."""
    if is_complex(values.dtype):
        parts = (resampled(each, shape, rng) for each in (values.real, values.imag))
        return np.asarray(next(parts) + 1j * next(parts), values.dtype)
    if not values.size:
        return np.zeros(shape, values.dtype)
    drawn, pool = rng.integers(values.size, size=shape), values.astype(np.float64).ravel()
    low = float(pool.min())
    span = float(pool.max()) / 2 - low / 2
    if not (is_inexact(values.dtype) and 0 < span < math.inf and (pool % 1).any()):
        return np.asarray(values.ravel()[drawn])
    # Smoothed, since sums of a few equal terms round unlike real data, and folded back at the ends.
    unit = (pool / 2 - low / 2) / span
    unit = unit[drawn] + unit.std() / 4 * rng.standard_normal(shape)
    return rounded(2 * (low / 2 + span * np.abs(1 - np.abs(1 - np.abs(unit)))), values.dtype)


def repeated(values: Array, shape: Shape) -> Array:
    """Resizes by repeating each element, so that [-inf, 0] becomes a long masked prefix."""
    for axis, (old, new) in enumerate(zip(values.shape, shape, strict=True)):
        if old != new:
            values = values.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
    return values
