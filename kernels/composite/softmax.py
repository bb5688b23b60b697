from typing import Any

from placeops.program import Tensor

from .common import total


def softmax(ctx: Any, x: Tensor, *, axis: int) -> Tensor:
    powers = (x - x.max(axis, keepdims=True).detach()).exp()
    return powers / total(powers, axis)


def softmax_grad(ctx: Any, out: Tensor, out_grad: Tensor, *, axis: int) -> Tensor:
    return out * (out_grad - total(out_grad * out, axis))
