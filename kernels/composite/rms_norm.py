import math
from typing import Any

from placeops.opdefs.rowkit import matrix_shape
from placeops.registry import Context

from .term import Term, composite


@composite("abs add div_no_nan divide maximum multiply reduce_max reduce_mean sqrt")
def rms_norm(
    ctx: Context, x: Term, scale: Term | None, *, epsilon: float, begin_norm_axis: int
) -> Any:
    x, floor = x.reshape(*matrix_shape(x, begin_norm_axis)), math.sqrt(epsilon)
    # Beside the larger of the peak and sqrt(epsilon), no square that matters leaves the range.
    peak = x.apply("abs").max(1).at_least(floor)
    scaled, small = x.over(peak), x.constant(floor).over(peak)
    inv_rms = 1 / ((scaled * scaled).mean(1) + small * small).sqrt() / peak
    if ctx.outputs.y is None:
        return None, inv_rms
    return x * inv_rms if scale is None else x * inv_rms * scale.reshape(x.shape[1]), inv_rms


@composite("multiply reduce_mean reduce_sum subtract")
def rms_norm_grad(
    ctx: Context,
    x: Term,
    scale: Term | None,
    inv_rms: Term,
    y_grad: Term,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> Any:
    rows, columns = matrix_shape(x, begin_norm_axis)
    inv_rms, y_grad = inv_rms.reshape(rows, 1), y_grad.reshape(rows, columns)
    xn, x_grad = x.reshape(rows, columns) * inv_rms, None
    if ctx.outputs.x_grad:
        g = y_grad if scale is None else y_grad * scale.reshape(columns)
        x_grad = (g - xn * (g * xn).mean(1)) * inv_rms
    return x_grad, ctx.outputs.scale_grad and (y_grad * xn).sum(0)
