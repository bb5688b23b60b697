import math
from collections.abc import Callable

from placeops.opdefs.gelu import TANH_CUBIC, TANH_LINEAR
from placeops.registry import Array, Context, Staged, TensorMeta

from .gate import Gate, elementwise, logistic_tail
from .simd import Vector
from .special import exp, scaled_normal_tail

_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)


@Gate
def _normal(a: Vector) -> tuple[Vector, Vector]:
    bell = exp(-0.5 * a * a)
    return bell * scaled_normal_tail(a), bell * _PEAK_DENSITY


@Gate
def _nearly_normal(a: Vector) -> tuple[Vector, Vector]:
    lower, density = logistic_tail(a * (TANH_LINEAR + TANH_CUBIC * (a * a)))
    return lower, density * (TANH_LINEAR + 3 * TANH_CUBIC * (a * a))


@Staged
def gelu(ctx: Context, x: TensorMeta, *, approximate: bool) -> Callable[..., Array]:
    return elementwise((_nearly_normal if approximate else _normal).forward, x)


@Staged
def gelu_grad(
    ctx: Context, x: TensorMeta, _: TensorMeta, *, approximate: bool
) -> Callable[..., Array]:
    return elementwise((_nearly_normal if approximate else _normal).backward, x)
