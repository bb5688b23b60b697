import math
from typing import Any

from placeops.opdefs.common.ranges import finite_or_nan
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
    peak = peak.minimum(float(float_info(x.dtype).max))  # so that inf / peak is inf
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
    inv_rms, y_grad = inv_rms.reshape(rows, 1), y_grad.reshape(rows, columns)
    inv_rms, limits = finite_or_nan(inv_rms), float_info(x.dtype)
    xn = x.reshape(rows, columns) * inv_rms
    # With so small an epsilon, inv_rms would magnify what underflows in g, and so it goes first.
    # Then a scale above 1 / eps would do that, and gives NaN.
    goes_first = epsilon < float(limits.eps) ** 2
    g = y_grad * inv_rms if goes_first else y_grad
    if scale is not None:
        scale, excess = scale.reshape(columns), float(limits.max * limits.eps)
        g = g * (scale + (scale * excess).detach() * 0 if goes_first else scale)
    slope = average(g * xn, 1)
    x_grad = g - xn * finite_or_nan(slope)
    return x_grad if goes_first else x_grad * inv_rms, (y_grad * xn).sum(0)
