from collections.abc import Callable
from typing import Any

import cupy as cp

from placeops.kernels.common import all_zeros
from placeops.registry import Context, TensorMeta

from .launch import staged_on_device
from .row_norm import plan_forward, plan_gradient
from .walks import is_wide


@staged_on_device
def layer_norm(
    ctx: Context,
    x: TensorMeta,
    scale: TensorMeta | None,
    bias: TensorMeta | None,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> Callable[..., Any]:
    if x.size == 0:
        return all_zeros(ctx, cp)
    affine = {"scale_is_wide": is_wide(scale, x), "bias_is_wide": is_wide(bias, x)}
    return plan_forward(ctx, "layer_norm", x, begin_norm_axis, 3, **affine, epsilon=epsilon)


@staged_on_device
def layer_norm_grad(
    ctx: Context,
    x: TensorMeta,
    scale: TensorMeta | None,
    bias: TensorMeta | None,
    *_: TensorMeta,
    epsilon: float,
    begin_norm_axis: int,
) -> Callable[..., Any]:
    run = plan_gradient(ctx, x, scale, bias, begin_norm_axis, epsilon)
    return lambda x, scale, bias, mean, variance, y_grad: run(x, y_grad, scale, mean, variance)
