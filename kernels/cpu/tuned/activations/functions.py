"""gelu and silu on vectors, for their own kernels and for the epilogues of others.

Each is x F(x), where F(-x) = 1 - F(x). With a = |x|, that is max(x, 0) - a F(-a). Only the small
tail F(-a) is computed, so nothing cancels, and negative x keeps its relative accuracy.
"""

import math

from placeops.opdefs.activations.gelu import TANH_CUBIC, TANH_LINEAR
from placeops.opdefs.common.activation import SATURATED

from ..runtime.jit import inlined
from ..vector.piecewise import TABLE_END, needs_formula, piecewise
from ..vector.simd import Vector, maximum, minimum, where
from ..vector.special import GAUSSIAN_CUTOFF, exp_nonpositive, gaussian, scaled_normal_tail

_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)


def _normal_lower(a: float) -> float:
    return math.erfc(a / math.sqrt(2)) / 2


# Past the tables' end these are too small to change a positive x's result, but not a negative's.
_LOWER = piecewise(_normal_lower)
_LOWER_SLOPE = piecewise(lambda a: _normal_lower(a) - a * _PEAK_DENSITY * math.exp(-a * a / 2))


@inlined
def _logistic_tail(a: Vector) -> tuple[Vector, Vector]:
    """F(-a) and F'(a), as the other tails give."""
    power = exp_nonpositive(-a)
    upper = 1 / (1 + power)
    return power * upper, power * upper * upper


@inlined
def _normal_tail(a: Vector) -> tuple[Vector, Vector]:
    height = gaussian(a)
    return height * scaled_normal_tail(a), height * _PEAK_DENSITY


@inlined
def _tanh_tail(a: Vector) -> tuple[Vector, Vector]:
    lower, density = _logistic_tail(a * (TANH_LINEAR + TANH_CUBIC * (a * a)))
    return lower, density * (TANH_LINEAR + 3 * TANH_CUBIC * (a * a))


@inlined
def _slope(x: Vector, a: Vector, tail: tuple[Vector, Vector]) -> Vector:
    below_zero = tail[0] - a * tail[1]
    return where(x < 0, below_zero, 1 - below_zero)


@inlined
def silu_of(x: Vector) -> Vector:
    a = minimum(abs(x), SATURATED)
    return maximum(x, 0) - a * _logistic_tail(a)[0]


@inlined
def gelu_of(x: Vector) -> Vector:
    a = minimum(abs(x), TABLE_END)
    out = maximum(x, 0) - a * _LOWER(a)
    some, lanes = needs_formula(x)
    if some:
        a = minimum(abs(x), GAUSSIAN_CUTOFF(x))
        out = where(lanes, maximum(x, 0) - a * _normal_tail(a)[0], out)
    return out


@inlined
def gelu_tanh_of(x: Vector) -> Vector:
    a = minimum(abs(x), SATURATED)
    return maximum(x, 0) - a * _tanh_tail(a)[0]


@inlined
def silu_slope(x: Vector) -> Vector:
    a = minimum(abs(x), SATURATED)
    return _slope(x, a, _logistic_tail(a))


@inlined
def gelu_slope(x: Vector) -> Vector:
    below_zero = _LOWER_SLOPE(minimum(abs(x), TABLE_END))
    slope = where(x < 0, below_zero, 1 - below_zero)
    some, lanes = needs_formula(x)
    if some:
        a = minimum(abs(x), GAUSSIAN_CUTOFF(x))
        slope = where(lanes, _slope(x, a, _normal_tail(a)), slope)
    return slope


@inlined
def gelu_tanh_slope(x: Vector) -> Vector:
    a = minimum(abs(x), SATURATED)
    return _slope(x, a, _tanh_tail(a))
