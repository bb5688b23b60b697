"""Functions on vectors that hold over the whole range, with IEEE 754's special values.

The polynomials interpolate at Chebyshev nodes. Each result is within about two units in the last
place, and depends on no other lane.
"""

import math

from ..runtime.jit import inlined
from ..vector.simd import Vector, as_exponent, constant, copysign, minimum, polynomial, where
from ..vector.special import EXP, LN2_HIGH, LN2_LOW, LOG2_E, ROUNDER, gaussian, scaled_normal_tail
from .lanes import equal, every, floor, fma, frexp, libm_cos, libm_sin

# fmt: off
_EXPM1 = polynomial(  # (exp(r) - 1 - r) / r², for |r| <= ln 2 / 2
    [0.5, 0.16666577, 0.0416665547, 0.00836317307, 0.00139261761],
    [0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326141, 0.0013888888888883752,
     0.00019841269874800493, 2.4801587325533363e-05, 2.7557255425746435e-06, 2.7557273661348637e-07,
     2.510520637395701e-08, 2.0914679376583935e-09],
)
_ATANH = polynomial(  # 2 (atanh(s) - s) / s³ in s², for |s| <= 3 - √8
    [0.66666685, 0.399887784, 0.295800462],
    [0.666666666666667, 0.3999999999989945, 0.28571428626001427, 0.22222211130560726,
     0.18182889433757515, 0.15331711346672997, 0.14616576421644387],
)
_SIN = polynomial(  # (sin(r) - r) / r³ in r², for |r| <= 0.8
    [-0.166666644, 0.00833270372, -0.00019578444],
    [-0.16666666666666663, 0.008333333333330467, -0.00019841269836043575, 2.7557315738586845e-06,
     -2.5051057394492127e-08, 1.5912864224903485e-10],
)
_COS = polynomial(  # cos(r) in r²
    [1, -0.5, 0.0416666644, -0.00138882584, 2.45384749e-05],
    [1, -0.5, 0.041666666666666664, -0.0013888888888887096, 2.4801587298318395e-05,
     -2.755731704403567e-07, 2.0876099692314926e-09, -1.1379338585298136e-11],
)
_ERF = polynomial(  # erf(x) / x - 1 in x², for |x| <= 1
    [0.128379166, -0.376126267, 0.112835947, -0.026854212, 0.00518908742, -0.000801686429,
     7.87587506e-05],
    [0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
     0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05,
     1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08,
     -7.795898827002142e-10],
)
# fmt: on

_UNDERFLOW, _OVERFLOW = constant(-104, -746), constant(89, 710)
_NORMAL_RESULTS = constant(87, 708)
_SMALLEST_NORMAL = constant(2.0**-126, 2.0**-1022)
_HALF_PI_HIGH = constant(1.5707963705062866, 1.5707963267948966)
_HALF_PI_MIDDLE = constant(-4.371138828673793e-08, 6.123233995736766e-17)
_HALF_PI_LOW = constant(-1.7151245100058819e-15, -1.4973849048591698e-33)
_LARGE_ANGLE = constant(2.0**17, 2.0**40)
"""Below it, three parts of π / 2 leave |r| <= 0.8 with all of its digits."""
_SQRT2 = math.sqrt(2)


@inlined
def _reduced(x: Vector) -> tuple[Vector, Vector]:
    """n + ROUNDER and r, with x = n ln 2 + r."""
    shifted = x * LOG2_E + ROUNDER(x)
    n = shifted - ROUNDER(x)
    return shifted, (x - n * LN2_HIGH(x)) - n * LN2_LOW(x)


@inlined
def exp(x: Vector) -> Vector:
    """Near the ends 2ⁿ comes as two factors, so that the result may be subnormal or infinite."""
    if every(abs(x) < _NORMAL_RESULTS(x)):
        shifted, r = _reduced(x)
        return EXP(r) * as_exponent(shifted)
    vanishes = x < _UNDERFLOW(x)  # kept out of the arithmetic, where an underflow is slow
    shifted, r = _reduced(where(vanishes, 0, minimum(x, _OVERFLOW(x))))
    half = (shifted - ROUNDER(x)) * 0.5 + ROUNDER(x)
    rest = (shifted - half) + ROUNDER(x)
    return where(vanishes, 0, EXP(r) * as_exponent(half) * as_exponent(rest))


@inlined
def tanh(x: Vector) -> Vector:
    """t / (t + 2), with t = exp(2 |x|) - 1 formed so that nothing cancels."""
    shifted, r = _reduced(2 * minimum(abs(x), 20))
    power = as_exponent(shifted)
    t = power * (r * r * _EXPM1(r) + r) + (power - 1)
    return copysign(t / (t + 2), x)


@inlined
def log(x: Vector) -> Vector:
    """e ln 2 + log(1 + f). That is 2 atanh(s) with s = f / (2 + f), and 2 s = f - s f."""
    is_subnormal = x < _SMALLEST_NORMAL(x)
    m, e = frexp(where(is_subnormal, x * 2.0**54, x))
    e, f = where(is_subnormal, e - 54, e), m - 1
    s = f / (m + 1)
    small = e * LN2_LOW(x) - s * (f - s * s * _ATANH(s * s))
    result = where(x < math.inf, e * LN2_HIGH(x) + (f + small), x)
    return where(x > 0, result, where(equal(x, 0), -math.inf, x * math.nan))


@inlined
def erf(x: Vector) -> Vector:
    a = minimum(abs(x), 6)
    scaled = a * _SQRT2
    far = 1 - 2 * gaussian(scaled) * scaled_normal_tail(scaled)
    return copysign(where(a < 1, a * _ERF(a * a) + a, far), x)


@inlined
def _shifted_sin(x: Vector, quarter_turns: float) -> Vector:
    """sin(x + quarter_turns π / 2), by Cody and Waite's reduction x = n π / 2 + r."""
    n = (x * (2 / math.pi) + ROUNDER(x)) - ROUNDER(x)
    r = fma(-n, _HALF_PI_HIGH(x), x)
    r = fma(-n, _HALF_PI_LOW(x), fma(-n, _HALF_PI_MIDDLE(x), r))
    turns = n * 0.25 + quarter_turns / 4
    turns -= floor(turns)
    z = r * r
    value = where(equal(abs(turns - 0.5), 0.25), _COS(z), r * z * _SIN(z) + r)
    return where(turns < 0.5, value, -value)


@inlined
def sin(x: Vector) -> Vector:
    result, is_modest = where(equal(x, 0), x, _shifted_sin(x, 0)), abs(x) < _LARGE_ANGLE(x)
    return result if every(is_modest) else where(is_modest, result, libm_sin(x))


@inlined
def cos(x: Vector) -> Vector:
    result, is_modest = _shifted_sin(x, 1), abs(x) < _LARGE_ANGLE(x)
    return result if every(is_modest) else where(is_modest, result, libm_cos(x))
