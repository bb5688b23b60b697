from collections.abc import Callable

from placeops.registry import Array, Context, Staged, TensorMeta

from .gate import Gate, elementwise, logistic_tail
from .simd import Vector


@Gate
def _logistic(a: Vector) -> tuple[Vector, Vector]:
    return logistic_tail(a)


@Staged
def silu(ctx: Context, x: TensorMeta) -> Callable[..., Array]:
    return elementwise(_logistic.forward, x)


@Staged
def silu_grad(ctx: Context, x: TensorMeta, _: TensorMeta) -> Callable[..., Array]:
    return elementwise(_logistic.backward, x)
