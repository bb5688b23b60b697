from collections.abc import Callable
from typing import Any

from placeops.registry import Context, TensorMeta

from .gate import plan_gate
from .launch import staged_on_device


@staged_on_device
def silu(ctx: Context, *_: TensorMeta) -> Callable[..., Any]:
    return plan_gate(ctx, "logistic_gate", linear=1, cubic=0)


silu_grad = silu
