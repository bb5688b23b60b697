import math
from typing import Any

from placeops.opdefs.common.rows import matrix_shape
from placeops.program import Tensor

from .common import average


def rms_norm(
    ctx: Any, x: Tensor, scale: Tensor | None, *, epsilon: float, begin_norm_axis: int
) -> Any:
    x, floor = x.reshape(*matrix_shape(x, begin_norm_axis)), math.sqrt(epsilon)
    # Beside the larger of the peak and sqrt(epsilon), no square that matters leaves the range.
    peak = abs(x).max(1, keepdims=True).maximum(floor).detach()
    scaled, small = x.div_no_nan(peak), x.constant(floor).div_no_nan(peak)
    inv_rms = 1 / (average(scaled * scaled, 1) + small * small).sqrt() / peak
    return x * inv_rms if scale is None else x * inv_rms * scale.reshape(x.shape[1]), inv_rms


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
    xn = x.reshape(rows, columns) * inv_rms
    g = y_grad if scale is None else y_grad * scale.reshape(columns)
    return (g - xn * average(g * xn, 1)) * inv_rms, (y_grad * xn).sum(0)
