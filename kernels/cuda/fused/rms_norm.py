import math
from collections.abc import Callable
from typing import Any

from placeops.registry import Context, TensorMeta

from .launch import staged_on_device
from .row_norm import plan_forward, plan_gradient
from .walks import is_wide


@staged_on_device
def rms_norm(
    ctx: Context, x: TensorMeta, scale: TensorMeta | None, *, epsilon: float, begin_norm_axis: int
) -> Callable[..., Any]:
    scalars = {"scale_is_wide": is_wide(scale, x), "root_epsilon": math.sqrt(epsilon)}
    return plan_forward(ctx, "rms_norm", x, begin_norm_axis, 2, **scalars)


@staged_on_device
def rms_norm_grad(
    ctx: Context,
    x: TensorMeta,
    scale: TensorMeta | None,
    *_: TensorMeta,
    epsilon: float,
    begin_norm_axis: int,
) -> Callable[..., Any]:
    run = plan_gradient(ctx, x, scale, None, begin_norm_axis, epsilon)
    return lambda x, scale, inv_rms, y_grad: run(x, y_grad, scale, None, inv_rms)
