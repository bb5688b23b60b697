"""The generator's exp and normal tail, on a hand-written kernel's vectors and for its ranges."""

import math

from placeops.kernels.loops import transcendental

from ..runtime.jit import inlined
from .simd import Vector, as_exponent, constant, is_double, maximum, polynomial

LOG2_E, _LN4 = transcendental.LOG2_E, math.log(4)
_LOWEST = constant(-88, -709)
"""Here the biased exponent comes out as 0, and so does the result."""
ROUNDER, _KNEE = constant(*transcendental.ROUNDER), constant(*transcendental.KNEE)
LN2_HIGH, LN2_LOW = constant(*transcendental.LN2_HIGH), constant(*transcendental.LN2_LOW)
EXP, _MILLS = polynomial(*transcendental.EXP), polynomial(*transcendental.MILLS)
_EXP_OF_MINUS_HALF = polynomial(
    *([c / (-2) ** k for k, c in enumerate(terms)] for terms in transcendental.EXP)
)

GAUSSIAN_CUTOFF = constant(math.sqrt(2 * 88), math.sqrt(2 * 709))
"""Where `gaussian` has come down to 0."""


@inlined
def exp_nonpositive(x: Vector) -> Vector:
    """exp(x) for x <= 0 or NaN, as 2ⁿ exp(x - n ln 2). It is 0 below the normal numbers."""
    x = maximum(x, _LOWEST(x))
    shifted = x * LOG2_E + ROUNDER(x)
    n = shifted - ROUNDER(x)
    return EXP((x - n * LN2_HIGH(x)) - n * LN2_LOW(x)) * as_exponent(shifted)


@inlined
def gaussian(a: Vector) -> Vector:
    """exp(-a² / 2) for |a| <= GAUSSIAN_CUTOFF."""
    square = a * a
    if is_double(a):
        return exp_nonpositive(-0.5 * square)
    # In float32, ln 4 is off by far less than the rounding of a², so it needs only one part.
    shifted = square * (-LOG2_E / 2) + ROUNDER(a)
    return _EXP_OF_MINUS_HALF(square + (shifted - ROUNDER(a)) * _LN4) * as_exponent(shifted)


@inlined
def scaled_normal_tail(a: Vector) -> Vector:
    """Φ(-a) exp(a² / 2) for 0 <= a <= GAUSSIAN_CUTOFF."""
    t = 1 / (_KNEE(a) + a)
    return _MILLS((_KNEE(a) - a) * t) * t
