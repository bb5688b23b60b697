"""Transcendental functions on vectors. The polynomials are minimax in relative error."""

import math

from ..runtime.jit import inlined
from .simd import Vector, as_exponent, constant, is_double, maximum, polynomial

LOG2_E, _LN4 = math.log2(math.e), math.log(4)
_LOWEST = constant(-88, -709)
"""Here the biased exponent comes out as 0, and so does the result."""
ROUNDER = constant(1.5 * 2**23 + 127, 1.5 * 2**52 + 1023)
"""Adding it rounds to an integer, and leaves that plus the exponent's bias in the lowest bits."""
# ln 2 in two parts. The first is short, so that its product with an exponent is exact.
LN2_HIGH = constant(0.693359375, 0.6931471803691238)
LN2_LOW = constant(math.log(2) - 0.693359375, 1.9082149292705877e-10)

# fmt: off
_EXP_TERMS = (  # for |r| <= ln 2 / 2, within 8e-9 and 2e-17
    [1, 1, 0.4999999955280513, 0.16666577311709246, 0.04166685335446945, 0.008363141750902515,
     0.0013901286665174996],
    [1, 1, 0.5000000000000001, 0.16666666666666644, 0.04166666666662434, 0.008333333333356183,
     0.0013888888917123062, 0.00019841269784698633, 2.4801521420172584e-05, 2.755735549209969e-06,
     2.762003530296327e-07, 2.5068166688603352e-08],
)

_KNEE = constant(3, 5)
_MILLS = polynomial(  # in (K - a) / (K + a): for a <= 14 within 5e-8, and a <= 39 within 2e-17
    [0.7290836691873361, 0.5093322851078582, 0.23001934944294403, 0.047256100238368494,
     -0.010479935952345422, -0.006923919430301922, 0.0010760370897152669, 0.0009032486248594883,
     -0.00026676448689660735],
    [0.769193049750063, 0.6653825028900566, 0.495305615969977, 0.31353315667131576,
     0.1650203661703616, 0.0691186387059519, 0.02079506680024135, 0.0029933767756967033,
     -0.000797869401468614, -0.000544899105874647, -5.937571134607871e-05, 4.9763010274010495e-05,
     1.6681145039152616e-05, -3.981491367780027e-06, -2.7690555772747703e-06, 3.377434052570292e-07,
     4.3268679909492076e-07, -4.3612663941568246e-08, -6.531999816000722e-08,
     1.0211073972744965e-08, 7.181986844884897e-09, -2.0139456333600803e-09],
)
# fmt: on
EXP = polynomial(*_EXP_TERMS)
_EXP_OF_MINUS_HALF = polynomial(*([c / (-2) ** k for k, c in enumerate(x)] for x in _EXP_TERMS))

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
