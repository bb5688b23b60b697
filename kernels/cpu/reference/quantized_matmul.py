from typing import Any

import numpy as np

from placeops.opdefs.common.quantization import repeated
from placeops.registry import Array, Context, is_integral

from .matmul_integer import matmul_integer


def requantized(sums: Array, axis: int, *inputs: Array, activation: str) -> Array:
    """In float64, which holds any int32."""
    scale, out_scale, out_zero_point, bias = inputs
    step, offset = (repeated(each, sums.shape, axis, 0) for each in (scale, bias))
    real, limits = sums.astype(np.float64), np.iinfo(out_zero_point.dtype)
    with np.errstate(all="ignore"):
        is_whole = bias is None or is_integral(bias.dtype)
        real = (real + offset) * step if is_whole else real * step + offset
        real = np.maximum(real, 0) if activation == "relu" else real
        out = np.clip(np.rint(real / out_scale) + out_zero_point, limits.min, limits.max)
    return np.where(np.isnan(out), 0, out).astype(out_zero_point.dtype)


def quantized_matmul(ctx: Context, *inputs: Any, activation: str) -> Array:
    sums = matmul_integer(ctx, *inputs[:4])
    return requantized(sums, sums.ndim - 1, *inputs[4:], activation=activation)
