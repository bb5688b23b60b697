"""The rest of C's mathematics, in forms that neither cancel nor overflow before their result."""

import math

import numpy as np

from placeops.program import Tensor
from placeops.registry import Accuracy, Case, Input

from ..casekit import elementwise, empty, hard, normal, ordinary, uniform
from ..common.shorthand import define
from .common import EXTREMES, UNARY, call

_LARGE = 2.0**28
"""From here on, 1 + x^2 rounds to x^2 in every dtype."""


def expm1_below_one(x: Tensor) -> Tensor:
    """exp(x) - 1 for x < 1, where nothing in 2 t / (1 - t) cancels."""
    t = (x * 0.5).tanh()
    return 2 * t / (1 - t)


def finite_log1p(x: Tensor) -> Tensor:
    """log(1 + x), where that is finite. The second term restores what rounding 1 + x lost."""
    rounded = 1 + x
    return rounded.log() + (x - (rounded - 1)) / rounded


def _log1p(x: Tensor) -> Tensor:
    return x.where(x == 0, finite_log1p(x).where((x > -1) & (x < math.inf), (1 + x).log()))


def _odd(x: Tensor, of_magnitude: Tensor) -> Tensor:
    return of_magnitude.where(x > 0, x.where(x == 0, -of_magnitude))


def _cosh(x: Tensor) -> Tensor:
    # e^x overflows before e^x / 2 does, so a large x gets e^(x - 1) e / 2, where x - 1 is exact.
    is_large = abs(x) > 20
    shift, factor = x.constant(1).where(is_large, 0), x.constant(math.e / 2).where(is_large, 0.5)
    return ((x - shift).exp() + (-x - shift).exp()) * factor


def _hypot1(x: Tensor) -> Tensor:
    """sqrt(1 + x^2)."""
    is_large = abs(x) > _LARGE
    return abs(x).where(is_large, (1 + x.constant(0).where(is_large, x) ** 2).sqrt())


def _leg(x: Tensor) -> Tensor:
    """sqrt(1 - x^2), which would cancel as it is written."""
    return ((1 - x) * (1 + x)).sqrt()


def _asinh(x: Tensor) -> Tensor:
    a = abs(x)
    small = finite_log1p(a + a * a / (1 + (1 + a * a).sqrt()))
    return _odd(x, (a.log() + math.log(2)).where(a > _LARGE, small))


def _acosh(x: Tensor) -> Tensor:
    small = finite_log1p(x - 1 + (x - 1).sqrt() * (x + 1).sqrt())
    return (x.log() + math.log(2)).where(x > _LARGE, small)


def _has_sign_bit(x: Tensor) -> Tensor:
    return x.minimum(1 / x) < 0


def _angle(rise: Tensor, run: Tensor) -> Tensor:
    """atan(rise / run) of magnitudes. It is folded into |t| <= tan(pi / 8), for Taylor's series."""
    t = rise.minimum(run) / rise.maximum(run)
    t = t.constant(1).where(rise > 0, 0).where(rise == run, t)  # for 0 / 0 and inf / inf
    is_far = t > math.tan(math.pi / 8)
    t = ((t - 1) / (t + 1)).where(is_far, t)
    series = t.constant(0)
    for k in range(20 if t.dtype == "float64" else 9, 0, -1):
        series = (series + (-1) ** k / (2 * k + 1)) * (t * t)
    angle = t + t * series + t.constant(math.pi / 4).where(is_far, 0)
    return (math.pi / 2 - angle).where(rise > run, angle)


def _atan2(x: Tensor, y: Tensor) -> Tensor:
    angle = _angle(abs(x), abs(y))
    angle = (math.pi - angle).where(_has_sign_bit(y), angle)
    return (-angle).where(_has_sign_bit(x), angle)


def _atan2_rule(x: Tensor, y: Tensor, out_grad: Tensor) -> tuple[Tensor, Tensor]:
    """(y, -x) / (x^2 + y^2), scaled so that the squares stay in range. It is 0 at the origin."""
    scale = abs(x).maximum(abs(y)).detach()
    x, y = x.div_no_nan(scale), y.div_no_nan(scale)
    share = out_grad.div_no_nan(x * x + y * y)
    return (share * y).div_no_nan(scale), (share * -x).div_no_nan(scale)


def _within(low: float, high: float) -> list[Case]:
    return [
        ordinary("matrix", x=uniform(4, 32, low=low, high=high)),
        hard("extremes", x=[*EXTREMES, 1, -1, 1 - 2**-7, 1 + 2**-7]),
        empty("no_elements", x=normal(2, 0)),
    ]


_FUNCTION = UNARY | {
    "accuracy": Accuracy(lambda call: {"out": np.abs(call.out)}, exact_specials=True)
}
_SIGNED = [0, -0.0, 1, -2, math.inf, -math.inf, math.nan]

# fmt: off
NAMES = (
    define("expm1", "exp(x) - 1, accurate near 0.", lambda x: expm1_below_one(x).where(x < 0.5, x.exp() - 1), lambda x, out_grad: out_grad * x.exp(), like=_FUNCTION),
    define("log1p", "log(1 + x), accurate near 0.", _log1p, lambda x, out_grad: out_grad / (1 + x), like=_FUNCTION, cases=_within(-0.9, 4)),
    define("tan", "The tangent.", lambda x: x.sin() / x.cos(), lambda x, out_grad: out_grad / x.cos() ** 2, like=UNARY, cases=_within(-1.4, 1.4)),
    define("sinh", "The hyperbolic sine.", lambda x: x.tanh() * _cosh(x), lambda x, out_grad: out_grad * call("cosh", x), like=_FUNCTION),
    define("cosh", "The hyperbolic cosine.", _cosh, lambda x, out_grad: out_grad * call("sinh", x), like=_FUNCTION),
    define("asin", "The inverse sine, from -pi / 2 to pi / 2.", lambda x: _odd(x, _angle(abs(x), _leg(x))), lambda x, out_grad: out_grad / _leg(x), like=_FUNCTION, cases=_within(-0.9, 0.9)),
    define("acos", "The inverse cosine, from 0 to pi.", lambda x: _atan2(_leg(x), x), lambda x, out_grad: -out_grad / _leg(x), like=_FUNCTION, cases=_within(-0.9, 0.9)),
    define("atan", "The inverse tangent, from -pi / 2 to pi / 2.", lambda x: _odd(x, _angle(abs(x), x.constant(1))), lambda x, out_grad: out_grad / (1 + x * x), like=_FUNCTION),
    define(
        "atan2", "The angle whose tangent is x / y, from -pi to pi, with C's rules for zeros and infinities.",
        _atan2,
        _atan2_rule,
        like=_FUNCTION | elementwise(Input("x", "The rise."), Input("y", "The run. It broadcasts with x.")),
        cases=[
            ordinary("row_and_column", x=normal(4, 1), y=normal(32)),
            hard("special_values", x=[[each] for each in _SIGNED], y=_SIGNED),
            empty("no_elements", x=normal(2, 0), y=normal(2, 1)),
        ],
    ),
    define("asinh", "The inverse hyperbolic sine.", _asinh, lambda x, out_grad: out_grad / _hypot1(x), like=_FUNCTION),
    define("acosh", "The inverse hyperbolic cosine, of x >= 1.", _acosh, lambda x, out_grad: out_grad / (x - 1).sqrt() / (x + 1).sqrt(), like=_FUNCTION, cases=_within(1.1, 9)),
    define("atanh", "The inverse hyperbolic tangent.", lambda x: _odd(x, 0.5 * _log1p(2 * abs(x) / (1 - abs(x)))), lambda x, out_grad: out_grad / (1 - x) / (1 + x), like=_FUNCTION, cases=_within(-0.9, 0.9)),
)
# fmt: on
