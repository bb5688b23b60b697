import math

import numpy as np

from placeops.opdefs.common.rows import matrix_shape
from placeops.registry import Array, Context

from .common import column_sums, formula, row_mean, split_exponent


@formula
def rms_norm(
    ctx: Context, x: Array, scale: Array, *, epsilon: float, begin_norm_axis: int
) -> tuple[Array, Array]:
    rows = x.reshape(matrix_shape(x, begin_norm_axis))
    scaled, exponent = split_exponent(rows, -1)
    rms = np.ldexp(np.sqrt(row_mean(scaled * scaled)).astype(np.float64), exponent)
    inv_rms = np.where(np.isfinite(rms), 1 / np.hypot(rms, math.sqrt(epsilon)), np.nan)
    y = rows * inv_rms.astype(x.dtype)
    return y if scale is None else y * scale.ravel(), inv_rms


@formula
def rms_norm_grad(
    ctx: Context,
    x: Array,
    scale: Array,
    inv_rms: Array,
    y_grad: Array,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> tuple[Array, Array]:
    shape, inv_rms = matrix_shape(x, begin_norm_axis), inv_rms.reshape(-1, 1)
    xn, y_grad = x.reshape(shape) * inv_rms, y_grad.reshape(shape)
    g = y_grad if scale is None else y_grad * scale.ravel()
    return (g - xn * row_mean(g * xn)) * inv_rms, column_sums(y_grad * xn)
