from collections.abc import Callable
from typing import Any

from placeops.opdefs.gelu import TANH_CUBIC, TANH_LINEAR
from placeops.registry import Context, TensorMeta

from .gate import plan_gate
from .launch import staged_on_device


@staged_on_device
def gelu(ctx: Context, *_: TensorMeta, approximate: bool) -> Callable[..., Any]:
    if approximate:
        return plan_gate(ctx, "logistic_gate", linear=TANH_LINEAR, cubic=TANH_CUBIC)
    return plan_gate(ctx, "normal_gate")


gelu_grad = gelu
