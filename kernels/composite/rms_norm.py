import math
from typing import Any

from placeops.opdefs.common.ranges import SMALL_EPSILON, finite_or_nan, loss_scale
from placeops.opdefs.common.rows import matrix_shape
from placeops.program import Tensor
from placeops.registry import float_info

from .common import average


def rms_norm(
    ctx: Any, x: Tensor, scale: Tensor | None, *, epsilon: float, begin_norm_axis: int
) -> Any:
    x, floor = x.reshape(*matrix_shape(x, begin_norm_axis)), math.sqrt(epsilon)
    # Beside the larger of the peak and sqrt(epsilon), no square that matters leaves the range.
    peak = abs(x).max(1, keepdims=True).maximum(floor).detach()
    peak = -(-peak).maximum(-float(float_info(x.dtype).max))  # so that inf / peak is inf
    scaled, small = x.div_no_nan(peak), x.constant(floor).div_no_nan(peak)
    inverse = 1 / (average(scaled * scaled, 1) + small * small).sqrt()
    y = scaled * inverse
    return y if scale is None else y * scale.reshape(x.shape[1]), inverse / peak


def rms_norm_grad(
    ctx: Any,
    x: Tensor,
    scale: Tensor | None,
    inv_rms: Tensor,
    y_grad: Tensor,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> Any:
    rows, columns = matrix_shape(x, begin_norm_axis)
    inv_rms = finite_or_nan(inv_rms.reshape(rows, 1))
    xn = x.reshape(rows, columns) * inv_rms
    g = y_grad = y_grad.reshape(rows, columns)
    if epsilon < SMALL_EPSILON:
        factor = loss_scale(1 / inv_rms)
        g, inv_rms = g * factor, inv_rms / factor
    g = g if scale is None else g * scale.reshape(columns)
    return (g - xn * finite_or_nan(average(g * xn, 1))) * inv_rms, (y_grad * xn).sum(0)
