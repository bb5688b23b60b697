import math
from collections.abc import Callable
from typing import Any

from placeops.opdefs.activations.gelu import TANH_CUBIC, TANH_LINEAR
from placeops.opdefs.common.activation import SATURATED
from placeops.program import Tensor

from .silu import bounded_sigmoid, sigmoid


def _distribution(x: Tensor, approximate: bool, logistic: Callable[[Tensor], Tensor]) -> Tensor:
    if approximate:
        return logistic(x * (x * x * TANH_CUBIC + TANH_LINEAR))
    return ((x * math.sqrt(0.5)).erf() + 1) * 0.5


def gelu(ctx: Any, x: Tensor, *, approximate: bool) -> Tensor:
    return x.maximum(-SATURATED) * _distribution(x, approximate, sigmoid)


def gelu_grad(ctx: Any, x: Tensor, out_grad: Tensor, *, approximate: bool) -> Tensor:
    x = x.maximum(-SATURATED).minimum(SATURATED)
    gate = _distribution(x, approximate, bounded_sigmoid)
    if approximate:
        density = gate * (1 - gate) * (x * x * (3 * TANH_CUBIC) + TANH_LINEAR)
    else:
        density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return out_grad * (gate + x * density)
