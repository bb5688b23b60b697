from typing import Any

from placeops.opdefs.common.activation import SATURATED
from placeops.program import Tensor


def sigmoid(x: Tensor) -> Tensor:
    return 1 / ((-x).exp() + 1)


def bounded_sigmoid(x: Tensor) -> Tensor:
    """sigmoid with x clamped below, so that its derivative is not NaN where exp(-x) overflows."""
    return sigmoid(x.maximum(-80 if x.dtype == "float32" else -700))


def silu(ctx: Any, x: Tensor) -> Tensor:
    return x.maximum(-SATURATED) * sigmoid(x)


def silu_grad(ctx: Any, x: Tensor, out_grad: Tensor) -> Tensor:
    x = x.maximum(-SATURATED).minimum(SATURATED)
    gate = bounded_sigmoid(x)
    return out_grad * (gate * (x * (1 - gate) + 1))
