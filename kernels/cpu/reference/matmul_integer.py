"""NumPy has no fast integer product, but BLAS in float64 is exact for up to 2³⁷ terms of 255²."""

import numpy as np

from placeops.registry import Array, Context, require_host_memory


def centred(codes: Array, zero_point: Array) -> Array:
    require_host_memory(8 * codes.size)
    return np.subtract(codes, 0 if zero_point is None else zero_point, dtype=np.float64)


def wrapped(sums: Array) -> Array:
    return sums.astype(np.int64).astype(np.int32, order="C")


def matmul_integer(
    ctx: Context, x: Array, y: Array, x_zero_point: Array, y_zero_point: Array
) -> Array:
    require_host_memory(16 * ctx.outputs.size)
    return wrapped(centred(x, x_zero_point) @ centred(y, y_zero_point))
