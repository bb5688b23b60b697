import math
from collections.abc import Callable

from placeops.opdefs.gelu import TANH_CUBIC, TANH_LINEAR
from placeops.registry import Array, Context, Staged, TensorMeta

from .gate import Gate, elementwise, logistic_tail
from .simd import Vector
from .special import BELL_END, bell, scaled_normal_tail

_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)


def _normal(a: Vector) -> tuple[Vector, Vector]:
    height = bell(a)
    return height * scaled_normal_tail(a), height * _PEAK_DENSITY


def _nearly_normal(a: Vector) -> tuple[Vector, Vector]:
    lower, density = logistic_tail(a * (TANH_LINEAR + TANH_CUBIC * (a * a)))
    return lower, density * (TANH_LINEAR + 3 * TANH_CUBIC * (a * a))


_EXACT, _APPROXIMATE = Gate(_normal, BELL_END), Gate(_nearly_normal)


@Staged
def gelu(ctx: Context, x: TensorMeta, *, approximate: bool) -> Callable[..., Array]:
    return elementwise((_APPROXIMATE if approximate else _EXACT).forward, x)


@Staged
def gelu_grad(
    ctx: Context, x: TensorMeta, _: TensorMeta, *, approximate: bool
) -> Callable[..., Array]:
    return elementwise((_APPROXIMATE if approximate else _EXACT).backward, x)
