"""C's mathematics for vectors, which LLVM would take one lane at a time.

Each function holds over the whole range, with IEEE 754's special values, and is within about two
units in the last place. A pair of constants is for float32 and for float64. A polynomial starts
with its constant term, and is minimax or interpolates at Chebyshev nodes.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .code import Value, bits_of, call, shortcut, where

LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2**23 + 127, 1.5 * 2**52 + 1023
"""Adding it rounds to an integer, and leaves that plus the exponent's bias in the lowest bits."""
# ln 2 in two parts. The first is short, so that its product with an exponent is exact.
LN2_HIGH = 0.693359375, 0.6931471803691238
LN2_LOW = math.log(2) - 0.693359375, 1.9082149292705877e-10
KNEE = 3, 5

# fmt: off
EXP = (  # for |r| <= ln 2 / 2, within 8e-9 and 2e-17
    [1, 1, 0.4999999955280513, 0.16666577311709246, 0.04166685335446945, 0.008363141750902515,
     0.0013901286665174996],
    [1, 1, 0.5000000000000001, 0.16666666666666644, 0.04166666666662434, 0.008333333333356183,
     0.0013888888917123062, 0.00019841269784698633, 2.4801521420172584e-05, 2.755735549209969e-06,
     2.762003530296327e-07, 2.5068166688603352e-08],
)
MILLS = (  # (K + a) Φ(-a) exp(a² / 2) in (K - a) / (K + a): to 14 within 5e-8, and 39 within 2e-17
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
_EXPM1 = (  # (exp(r) - 1 - r) / r², for |r| <= ln 2 / 2
    [0.5, 0.16666577, 0.0416665547, 0.00836317307, 0.00139261761],
    [0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326141, 0.0013888888888883752,
     0.00019841269874800493, 2.4801587325533363e-05, 2.7557255425746435e-06, 2.7557273661348637e-07,
     2.510520637395701e-08, 2.0914679376583935e-09],
)
_ATANH = (  # 2 (atanh(s) - s) / s³ in s², for |s| <= 3 - √8
    [0.66666685, 0.399887784, 0.295800462],
    [0.666666666666667, 0.3999999999989945, 0.28571428626001427, 0.22222211130560726,
     0.18182889433757515, 0.15331711346672997, 0.14616576421644387],
)
_SIN = (  # (sin(r) - r) / r³ in r², for |r| <= 0.8
    [-0.166666644, 0.00833270372, -0.00019578444],
    [-0.16666666666666663, 0.008333333333330467, -0.00019841269836043575, 2.7557315738586845e-06,
     -2.5051057394492127e-08, 1.5912864224903485e-10],
)
_COS = (  # cos(r) in r²
    [1, -0.5, 0.0416666644, -0.00138882584, 2.45384749e-05],
    [1, -0.5, 0.041666666666666664, -0.0013888888888887096, 2.4801587298318395e-05,
     -2.755731704403567e-07, 2.0876099692314926e-09, -1.1379338585298136e-11],
)
_ERF = (  # erf(x) / x - 1 in x², for |x| <= 1
    [0.128379166, -0.376126267, 0.112835947, -0.026854212, 0.00518908742, -0.000801686429,
     7.87587506e-05],
    [0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
     0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05,
     1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08,
     -7.795898827002142e-10],
)
# fmt: on

_HALF_PI = (
    (1.5707963705062866, 1.5707963267948966),
    (-4.371138828673793e-08, 6.123233995736766e-17),
    (-1.7151245100058819e-15, -1.4973849048591698e-33),
)
_LARGE_ANGLE = 2.0**17, 2.0**40
"""Below it, the three parts of π / 2 leave |r| <= 0.8 with all of its digits."""


def _pick(pair: Sequence[float], x: Value) -> float:
    return pair[x.dtype == "float64"]


def _polynomial(pair: Sequence[Sequence[float]], x: Value) -> Value:
    def horner(terms: Sequence[Value], x: Value) -> Value:
        return horner(terms[1:], x) * x + terms[0] if terms[1:] else terms[0]

    terms = list(map(x.like, pair[x.dtype == "float64"]))
    # Two chains in x² halve the latency. The last steps, whose rounding counts, stay in one.
    if len(terms) > 7:
        terms[2:] = [horner([horner(terms[k::2], x * x) for k in (2, 3)], x)]
    return horner(terms, x)


def _at_most(x: Value, limit: float) -> Value:
    return where(x > limit, limit, x)


def _reduced(x: Value) -> tuple[Value, Value]:
    """n + ROUNDER and r, with x = n ln 2 + r."""
    shifted = x * LOG2_E + _pick(ROUNDER, x)
    n = shifted - _pick(ROUNDER, x)
    return shifted, (x - n * _pick(LN2_HIGH, x)) - n * _pick(LN2_LOW, x)


def _power_of_two(shifted: Value) -> Value:
    """2ⁿ, from n + ROUNDER."""
    bits = shifted.view(f"uint{bits_of(shifted.dtype)}")
    return (bits << _pick((23, 52), shifted)).view(shifted.dtype)


def _moderate_exp(x: Value) -> Value:
    shifted, r = _reduced(x)
    return _polynomial(EXP, r) * _power_of_two(shifted)


def _exp(x: Value) -> Value:
    def near_the_ends() -> Value:
        """2ⁿ comes as two factors, so that the result may be subnormal or infinite."""
        vanishes, rounder = x < _pick((-104, -746), x), _pick(ROUNDER, x)
        shifted, r = _reduced(where(vanishes, 0, _at_most(x, _pick((89, 710), x))))
        half = (shifted - rounder) * 0.5 + rounder
        rest = _power_of_two((shifted - half) + rounder)
        return where(vanishes, 0, _polynomial(EXP, r) * _power_of_two(half) * rest)

    return shortcut(abs(x) < _pick((87, 708), x), _moderate_exp(x), near_the_ends)


def _tanh(x: Value) -> Value:
    """t / (t + 2), with t = exp(2 |x|) - 1 formed so that nothing cancels."""
    shifted, r = _reduced(2 * _at_most(abs(x), 20))
    power = _power_of_two(shifted)
    t = power * (r * r * _polynomial(_EXPM1, r) + r) + (power - 1)
    return call("copysign", t / (t + 2), x)


def _frexp(x: Value) -> tuple[Value, Value]:
    """m and e with x = m 2ᵉ and √½ <= m < √2, for a positive normal x."""
    word, shift = f"int{bits_of(x.dtype)}", _pick((23, 52), x)
    bits = x.view(f"u{word}").to(word)
    exponent = bits - np.array(math.sqrt(0.5), x.dtype).view(word).item() >> shift
    fraction = (bits - (exponent << shift)).to(f"u{word}").view(x.dtype)
    return fraction, exponent.to("int32").to(x.dtype)


def _log(x: Value) -> Value:
    """e ln 2 + log(1 + f). That is 2 atanh(s) with s = f / (2 + f), and 2 s = f - s f."""
    is_subnormal = x < _pick((2.0**-126, 2.0**-1022), x)
    m, e = _frexp(where(is_subnormal, x * 2.0**54, x))
    e, f = where(is_subnormal, e - 54, e), m - 1
    s = f / (m + 1)
    small = e * _pick(LN2_LOW, x) - s * (f - s * s * _polynomial(_ATANH, s * s))
    result = where(x < math.inf, e * _pick(LN2_HIGH, x) + (f + small), x)
    return where(x > 0, result, where(x.equals(0), -math.inf, x.like(math.nan)))


def _erf(x: Value) -> Value:
    a = _at_most(abs(x), 6)
    scaled, knee = a * math.sqrt(2), _pick(KNEE, x)
    t = 1 / (knee + scaled)
    far = 1 - 2 * _moderate_exp(-a * a) * (_polynomial(MILLS, (knee - scaled) * t) * t)
    return call("copysign", where(a < 1, a * _polynomial(_ERF, a * a) + a, far), x)


def _shifted_sin(x: Value, quarter_turns: float) -> Value:
    """sin(x + quarter_turns π / 2), by Cody and Waite's reduction x = n π / 2 + r."""
    n, r = (x * (2 / math.pi) + _pick(ROUNDER, x)) - _pick(ROUNDER, x), x
    for part in _HALF_PI:
        r = call("fma", -n, _pick(part, x), r)
    turns, z = n * 0.25 + quarter_turns / 4, r * r
    turns -= call("floor", turns)
    is_cosine = abs(turns - 0.5).equals(0.25)
    value = where(is_cosine, _polynomial(_COS, z), r * z * _polynomial(_SIN, z) + r)
    return where(turns < 0.5, value, -value)


def _sin(x: Value) -> Value:
    modest = where(x.equals(0), x, _shifted_sin(x, 0))
    return shortcut(abs(x) < _pick(_LARGE_ANGLE, x), modest, lambda: call("libm_sin", x))


def _cos(x: Value) -> Value:
    modest = _shifted_sin(x, 1)
    return shortcut(abs(x) < _pick(_LARGE_ANGLE, x), modest, lambda: call("libm_cos", x))


def _pow(x: Value, y: Value) -> Value:
    """For float32 it works in float64, since exp magnifies the rounding of y log |x|."""
    if x.dtype == "float64":
        return call("libm_pow", x, y)
    wide = x.to("float64")

    def general() -> Value:
        size = _exp(y.to("float64") * _log(abs(wide))).to(x.dtype)
        size = where(abs(x).equals(1), where(y.equals(y), 1, y), size)
        is_odd = (y - 2 * call("floor", y / 2)).equals(1)
        signed = where(is_odd, call("copysign", size, x), size)
        fractional = where((x < 0) & (x > -math.inf), math.nan, size)
        result = where(call("floor", y).equals(y), signed, fractional)
        return where(y.equals(0) | x.equals(1), 1, result)

    return shortcut(y.equals(3), (wide * wide * wide).to(x.dtype), general)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    each.__name__[1:]: each for each in (_exp, _log, _tanh, _erf, _sin, _cos, _pow)
}
