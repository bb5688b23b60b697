import math

import numpy as np

from placeops.opdefs.common.rows import matrix_shape
from placeops.registry import Array, Context

from .common import column_sums, formula, row_mean, scaled_product


@formula
def rms_norm(
    ctx: Context, x: Array, scale: Array, *, epsilon: float, begin_norm_axis: int
) -> tuple[Array, Array]:
    rows, floor = x.reshape(matrix_shape(x, begin_norm_axis)), math.sqrt(epsilon)
    # Beside the larger of the peak and sqrt(epsilon), no square that matters leaves the range.
    _, exponent = np.frexp(np.abs(rows).max(1, keepdims=True, initial=floor))
    scaled = np.ldexp(rows, -exponent)
    inverse = 1 / np.hypot(np.sqrt(row_mean(scaled * scaled)), np.ldexp(floor, -exponent))
    y = scaled * inverse.astype(x.dtype)
    return y if scale is None else y * scale.ravel(), np.ldexp(inverse, -exponent)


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
    inv_rms = inv_rms - inv_rms * 0  # NaN if it overflowed
    xn, y_grad = x.reshape(shape) * inv_rms, y_grad.reshape(shape)
    # g may be out of range where g * inv_rms is not.
    g, exponent = scaled_product(y_grad, *[] if scale is None else [scale.ravel()], axis=-1)
    mantissa, own_exponent = np.frexp(inv_rms)
    x_grad = np.ldexp((g - xn * row_mean(g * xn)) * mantissa, exponent + own_exponent)
    return x_grad, column_sums(y_grad * xn)
