"""Everyday arithmetic on one tensor."""

import math

from placeops.program import Tensor
from placeops.registry import FLOAT_DTYPES, INT_DTYPES, BoolAttr, FloatAttr, Shape, TensorMeta

from ..casekit import hard, invalid, normal, ordinary, uniform
from ..common.shorthand import define
from ..primitives.common import EXACT, NUMBERS
from ..primitives.movement import require_representable
from .common import UNARY, UNARY_CASES, cases_with


def clip(x: Tensor, low: float, high: float) -> Tensor:
    x = x if low == -math.inf else x.maximum(low)
    return x if high == math.inf else x.minimum(high)


def between(x: Tensor, low: float, high: float, value: Tensor) -> Tensor:
    """`value`, with 0 where x is at or beyond a finite bound."""
    zero = value.constant(0)
    value = value if low == -math.inf else zero.where(x <= low, value)
    return value if high == math.inf else zero.where(x >= high, value)


def _infer_clip(x: TensorMeta, **bounds: float) -> Shape:
    for name, unbounded in {"min": -math.inf, "max": math.inf}.items():
        if bounds[name] != unbounded:
            require_representable(name, bounds[name], x.dtype)
    return x.shape


def _scale(x: Tensor, *, scale: float, bias: float, bias_after_scale: bool) -> Tensor:
    if not bias:
        return x * scale
    return x * scale + bias if bias_after_scale else (x + bias) * scale


def _infer_scale(x: TensorMeta, *, scale: float, bias: float, bias_after_scale: bool) -> Shape:
    require_representable("scale", scale, x.dtype)
    require_representable("bias", bias, x.dtype)
    return x.shape


def _sign(x: Tensor) -> Tensor:
    return x.constant(1).where(x > 0, x.constant(-1).where(x < 0, x))


def _round(x: Tensor) -> Tensor:
    """Rounds half to even. floor(x + 0.5) is wrong just below a half, and for odd x above 2^23."""
    whole = abs(x).floor()
    fraction, parity = abs(x) - whole, whole - (whole * 0.5).floor() * 2
    return (whole + parity.where(fraction == 0.5, x.constant(1).where(fraction > 0.5, 0))) * _sign(
        x
    )


_HALVES = hard("halves", x=[-2.5, -1.5, -0.5, 0.5 - 2**-25, 0.5, 1.5, 2.5, 2**23 + 1])
_POSITIVE_CASES = [ordinary("matrix", x=uniform(4, 32, low=0.1, high=4)), *UNARY_CASES[1:]]

# fmt: off
NAMES = (
    define(
        "clip", "minimum(maximum(x, min), max). The gradient at a bound is 0.",
        lambda x, **bounds: clip(x, bounds["min"], bounds["max"]),
        lambda x, out_grad, **bounds: between(x, bounds["min"], bounds["max"], out_grad),
        like=UNARY, attrs=[FloatAttr("min", "The lower bound.", default=-math.inf, finite=False), FloatAttr("max", "The upper bound.", default=math.inf, finite=False)],
        dtypes=NUMBERS, infer_shape=_infer_clip, accuracy=EXACT,
        cases=[*cases_with(min=-1, max=2), invalid("fraction", "cannot hold", x=normal(2), min=0.5).only(*INT_DTYPES)],
    ),
    define(
        "scale", "x * scale + bias; or, without bias_after_scale, (x + bias) * scale.",
        _scale,
        lambda out_grad, scale: out_grad * scale,
        like=UNARY, attrs=[FloatAttr("scale", "The factor; whole for an integer x.", default=1, finite=False), FloatAttr("bias", "The term; whole for an integer x.", default=0, finite=False), BoolAttr("bias_after_scale", "Multiply first, and then add.", default=True)],
        dtypes=NUMBERS, infer_shape=_infer_scale,
        cases=[*cases_with(scale=-3, bias=2, bias_after_scale=False), ordinary("affine", x=normal(32), scale=0.3, bias=0.7).only(*FLOAT_DTYPES)],
    ),
    define(
        "square", "x * x.",
        lambda x: x * x,
        lambda x, out_grad: out_grad * x * 2,
        like=UNARY, dtypes=NUMBERS,
    ),
    define(
        "reciprocal", "1 / x.",
        lambda x: 1 / x,
        lambda x, out_grad: -out_grad / x / x,
        like=UNARY, cases=_POSITIVE_CASES,
    ),
    define(
        "rsqrt", "1 / sqrt(x).",
        lambda x: 1 / x.sqrt(),
        lambda x, out_grad: out_grad * -0.5 / x.sqrt() / x,
        like=UNARY, cases=_POSITIVE_CASES,
    ),
    define("sign", "-1, 0 or 1, and NaN for NaN.", _sign, like=UNARY, dtypes=NUMBERS, widen=False, stop_gradient=True, accuracy=EXACT),
    define("ceil", "The smallest whole number that is not below x.", lambda x: -(-x).floor(), like=UNARY, widen=False, stop_gradient=True, accuracy=EXACT),
    define("round", "The nearest whole number; of two, the even one.", _round, like=UNARY, stop_gradient=True, accuracy=EXACT, cases=[*UNARY_CASES, _HALVES]),
)
# fmt: on
