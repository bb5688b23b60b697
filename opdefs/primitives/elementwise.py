"""Primitives that work element by element, with NumPy's broadcasting.

NaN propagates, and integers wrap around. A complex gradient is the conjugate one, as in torch.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    COMPLEX_DTYPES,
    FLOAT_DTYPES,
    INT_DTYPES,
    REAL,
    STORAGE_DTYPES,
    Accuracy,
    Array,
    DType,
    Input,
    Output,
    Trait,
    fixed_dtype,
    float_info,
    register_composite,
)

from ..casekit import (
    elementwise,
    empty,
    hard,
    invalid,
    normal,
    ordinary,
    ragged,
    toward_limit,
    uniform,
)
from ..common.shorthand import define
from .common import (
    EVERY_FLOAT,
    EVERY_INTEGER,
    EXACT,
    INEXACT,
    MASK,
    NUMBERS,
    ORDERED,
    every_code,
    only_for,
)

_RELATIVE = Accuracy(lambda call: {"out": np.abs(call.out)}, exact_specials=True)
_SPECIAL = [0, -0.0, 1, -2, math.inf, -math.inf, math.nan]


def _around_one(rng: Any, dtype: DType) -> Array:
    return 1 + float(float_info(dtype).eps) * np.array([-1, 0, 1])


def _extreme_integers(rng: Any, dtype: DType) -> Array:
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([low, low + 1, -3, -1, 0, 1, 2, high // 4, high - 1, high]).astype(dtype)


# fmt: off
_UNARY_CASES = [
    ordinary("matrix", x=uniform(4, 32, low=0.1, high=4)),
    ragged("odd", x=normal(3, 7, 101, std=3)),
    ragged("scalar", x=uniform(low=0.5)),
    *only_for(
        INEXACT,
        hard("special_values", x=_SPECIAL),
        hard("near_zero", x=normal(19, std=1e-4)),
        hard("large", x=toward_limit(normal(19), 0.5)),
    ),
    hard("extreme_integers", x=_extreme_integers).only(*INT_DTYPES),
    empty("no_elements", x=normal(2, 0)),
    invalid("integers", "dtype int8", x=np.ones(2, np.int8)),
]
_LOG_CASES = [replace(case, kind="hard") if case.name == "odd" else case for case in _UNARY_CASES]
_BINARY_CASES = [
    ordinary("same_shape", x=normal(4, 32), y=normal(4, 32)),
    ordinary("row_and_column", x=normal(4, 1), y=normal(32)),
    ragged("long", x=normal(2, 4133), y=normal(2, 1)),
    ragged("interleaved", x=normal(2, 1, 5, 1, 3), y=normal(3, 1, 7, 3)),
    ragged("scalar", x=normal(), y=normal(37)),
    ragged("scalars", x=normal(), y=normal()),
    *only_for(
        INEXACT,
        hard("special_values", x=[[value] for value in _SPECIAL], y=_SPECIAL).only(*FLOAT_DTYPES),
        hard("large", x=toward_limit(uniform(19), 0.45), y=toward_limit(uniform(19), 0.45)),
        hard("huge", x=toward_limit(uniform(19), 0.9), y=toward_limit(uniform(19), 0.9)).only(*FLOAT_DTYPES),
        hard("tiny", x=toward_limit(uniform(19, low=0.5), -0.9), y=toward_limit(uniform(19, low=0.5), -0.9)),
        hard("neighbours", x=[1, 1, 1], y=_around_one),
    ),
    hard("extreme_integers", x=lambda *how: _extreme_integers(*how)[:, None], y=_extreme_integers).only(*EVERY_INTEGER),
    empty("no_elements", x=normal(2, 0), y=normal(2, 1)),
    invalid("shapes", "broadcast", x=normal(2, 3), y=normal(2)),
]
_ORDER_CASES = [
    *_BINARY_CASES,
    hard("every_pair", x=lambda *how: every_code(*how)[:, None], y=every_code).only(*STORAGE_DTYPES),
]
_POWER_CASES = [
    ordinary("positive_base", x=uniform(4, 32, low=0.5, high=4), y=normal(32)),
    *(case.forward_only() if case.kind != "empty" else case for case in _BINARY_CASES),
    hard("whole_exponents", x=[[-2], [-1], [0], [3]], y=[0, 1, 2, 3]),
]
_ALTERNATING = np.arange(37) % 3 == 0
_WHERE_CASES = [
    ordinary("same_shape", condition=_ALTERNATING, x=normal(37), y=normal(37)),
    ragged("broadcast", condition=_ALTERNATING[:, None], x=normal(2, 1, 19), y=normal()),
    hard("hides_nan", condition=np.array([True, False]), x=[1, math.nan], y=[math.inf, 2]).only(*EVERY_FLOAT),
    hard("extreme_integers", condition=_ALTERNATING[:10], x=_extreme_integers, y=normal()).only(*EVERY_INTEGER),
    empty("no_elements", condition=_ALTERNATING[:0], x=normal(1), y=normal(0)),
    invalid("float_condition", "must be bool", condition=np.ones(2), x=normal(2), y=normal(2)),
]
# fmt: on


_UNARY = elementwise("x") | {
    "traits": Trait.ELEMENTWISE,
    "accuracy": _RELATIVE,
    "cases": _UNARY_CASES,
}
_BINARY = _UNARY | elementwise("x", "y") | {"cases": _BINARY_CASES}
_ORDER = _BINARY | {"dtypes": ORDERED, "cases": _ORDER_CASES}
_COMPARISON = _ORDER | {"outputs": [MASK], "accuracy": EXACT}


def _quotient_rule(divide: Callable[[Tensor, Tensor], Tensor]) -> Any:
    return lambda x, y, out_grad: (divide(out_grad, y), -divide(out_grad, y) * divide(x, y))


def _min_max_rule(x: Tensor, y: Tensor, out: Tensor, out_grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of maximum and minimum. In a tie, each input gets half."""
    share = (out_grad * 0.5).where(x == y, out_grad)
    return share.where(out == x, 0), share.where(out == y, 0)


def _abs_rule(x: Tensor, out_grad: Tensor) -> Tensor:
    return x.constant(0).where(x == 0, out_grad.where(x > 0, -out_grad))


def _power_rule(x: Tensor, y: Tensor, out_grad: Tensor) -> tuple[Tensor, Tensor]:
    """pow's gradient.

    x^0 and 0^y are constant. Both branches stay finite, for second derivatives.
    """
    zero, one = x.constant(0), x.constant(1)
    in_x = zero.where(y == 0, y * x ** one.where(y == 0, y - 1))
    return out_grad * in_x, out_grad * zero.where(x == 0, x**y * one.where(x == 0, x).log())


def _power_scale(call: SimpleNamespace) -> dict[str, Array]:
    """The error scale of pow, computed as exp(y log x)."""
    return {"out": np.abs(call.out) * (2 + np.abs(call.y * np.log(np.abs(call.x))))}


def _less(x: Tensor, y: Tensor) -> Tensor:
    """less without a kernel. A device may have bool only in `where`."""
    if x.dtype == bool:
        x, y = x.astype("float32"), y.astype("float32")
    zero, one = x.constant(0), x.constant(1)
    return zero.where(x == y, one.where(x.minimum(y) == x, 0)) == 1


def _bitwise_and(x: Tensor, y: Tensor) -> Tensor:
    """bitwise_and without a kernel: the bits below the sign lie along a new axis."""
    bits = 8 * x.dtype.itemsize - 1
    weights = x.constant([2**k for k in range(bits)])
    both = (x[..., None] // weights % 2) * (y[..., None] // weights % 2)
    return (both * weights).sum(-1) + x.constant(-(2**bits)).where(x.maximum(y) < 0, 0)


_SUMMABLE = NUMBERS + COMPLEX_DTYPES
_TRIG_ACCURACY = Accuracy(
    lambda call: {"out": np.abs(call.out) + np.minimum(np.abs(call.x), 1)}, exact_specials=True
)

# fmt: off
NAMES = (
    define("add", "x + y.", like=_BINARY, rule=lambda out_grad: (out_grad, out_grad), widen=False, dtypes=_SUMMABLE),
    define("subtract", "x - y.", like=_BINARY, rule=lambda out_grad: (out_grad, -out_grad), widen=False, dtypes=_SUMMABLE),
    define("multiply", "x * y.", like=_BINARY, rule=lambda x, y, out_grad: (out_grad * y.conj(), out_grad * x.conj()), dtypes=INEXACT + INT_DTYPES),
    define("divide", "x / y.", like=_BINARY, rule=_quotient_rule(Tensor.__truediv__)),
    define("div_no_nan", "x / y, and 0 where y is 0.", like=_BINARY, rule=_quotient_rule(Tensor.div_no_nan)),
    define("floor_divide", "Python's x // y. An integer over 0 is 0.", like=_BINARY, dtypes=NUMBERS, stop_gradient=True),
    define("remainder", "Python's x % y, with the sign of y. An integer's by 0 is 0.", like=_BINARY, rule=lambda x, y, out_grad: (out_grad, -out_grad * (x // y)), dtypes=NUMBERS),
    define("pow", "x to the power y. For integers, rounded toward 0, and 0 for 0 to a negative power.", like=_BINARY, rule=_power_rule, dtypes=NUMBERS, cases=_POWER_CASES, accuracy=Accuracy(_power_scale)),
    define("bitwise_and", "The bits that are set in both x and y.", _bitwise_and, like=_BINARY, dtypes=INT_DTYPES, accuracy=EXACT, cases=only_for(INT_DTYPES, *(x for x in _BINARY_CASES if x.kind != "hard" or x.name == "extreme_integers"))),
    define("maximum", "The larger of x and y, or NaN if either is. Of masks, or.", like=_ORDER, rule=_min_max_rule),
    define("minimum", "The smaller of x and y, or NaN if either is. Of masks, and.", like=_ORDER, rule=_min_max_rule),
    define("equal", "x == y.", like=_COMPARISON),
    define("less", "x < y.", like=_COMPARISON, aliases=["less_than"], composite=_less),
    define("abs", "|x|.", like=_UNARY, rule=_abs_rule, widen=False, dtypes=NUMBERS),
    define("floor", "The largest whole number that is not above x.", like=_UNARY, stop_gradient=True, accuracy=EXACT),
    define("sqrt", "The square root.", like=_UNARY, rule=lambda x, out_grad: out_grad * 0.5 / x.sqrt()),
    define("exp", "e to the power x.", like=_UNARY, rule=lambda out, out_grad: out_grad * out),
    define("log", "The natural logarithm.", like=_UNARY, rule=lambda x, out_grad: out_grad / x, cases=_LOG_CASES),
    define("sin", "The sine.", like=_UNARY, rule=lambda x, out_grad: out_grad * x.cos(), accuracy=_TRIG_ACCURACY),
    define("cos", "The cosine.", like=_UNARY, rule=lambda x, out_grad: -out_grad * x.sin(), accuracy=_TRIG_ACCURACY),
    define("erf", "The error function.", like=_UNARY, rule=lambda x, out_grad: out_grad * (-x * x).exp() * (2 / math.sqrt(math.pi))),
    define("tanh", "The hyperbolic tangent.", like=_UNARY, rule=lambda out, out_grad: out_grad * (1 - out) * (1 + out)),
    define("conj", "The complex conjugate.", like=_UNARY, rule=lambda out_grad: out_grad.conj(), dtypes=COMPLEX_DTYPES),
    define("real", "The real part.", like=_UNARY, rule=lambda out_grad: out_grad, dtypes=COMPLEX_DTYPES, outputs=[Output("out", "In x's shape.", dtype=REAL)]),
    define(
        "where",
        "x where the condition holds, and y elsewhere.",
        rule=lambda condition, out_grad: (out_grad.where(condition, 0), out_grad.constant(0).where(condition, out_grad)),
        like=_BINARY | elementwise(Input("condition", "True chooses x.", dtype=fixed_dtype("bool")), "x", "y"),
        key="x", dtypes=ORDERED, widen=False, cases=_WHERE_CASES,
    ),
)
# fmt: on


def _through_floats(op: str) -> None:
    """Registers the op on bool through float32, for a device that has bool only in `where`."""

    @register_composite(f"placeops::{op}", dtypes=["bool"])
    def composite(ctx: Any, *masks: Tensor) -> Tensor:
        result: Tensor = ctx.run_op(f"placeops::{op}", *(each.astype("float32") for each in masks))
        return result if op == "equal" else result == 1


for _op in ("equal", "maximum", "minimum"):
    _through_floats(_op)
