"""Arithmetic, comparisons, activations and casts."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from placeops.program import Tensor
from placeops.registry import NotFoundError, as_dtype, is_inexact

from ..formulas import add_n, expm1, in_compute_dtype, log1p, saturating_cast, tan, widened
from ..lowering import host_values, op
from ..tracer import MAX_READ_ELEMENTS
from .common import ELEMENT_TYPES, OPERATORS, Call, Flag, operator

# fmt: off
_ONE_TO_ONE = {
    "Abs": "abs", "Ceil": "ceil", "Cos": "cos", "Erf": "erf", "Exp": "exp", "Floor": "floor",
    "Log": "log", "Reciprocal": "reciprocal", "Round": "round", "Sign": "sign", "Sin": "sin",
    "Sqrt": "sqrt", "Tanh": "tanh", "IsNaN": "isnan",
    "HardSwish": "hardswish", "Mish": "mish", "Sigmoid": "sigmoid", "Softplus": "softplus",
    "Softsign": "softsign", "Relu": "relu",
    "Add": "add", "Sub": "subtract", "Mul": "multiply", "Where": "where",
    "Equal": "equal", "Less": "less", "LessOrEqual": "less_equal", "Greater": "greater_than",
    "GreaterOrEqual": "greater_equal",
    "And": "logical_and", "Or": "logical_or", "Xor": "logical_xor", "Not": "logical_not",
}
# fmt: on


def _converter_to(name: str) -> Callable[..., Any]:
    return lambda call, *inputs: op(name, *inputs)


OPERATORS.update({kind: _converter_to(name) for kind, name in _ONE_TO_ONE.items()})
OPERATORS.update(
    Identity=lambda call, x: x,
    Neg=lambda call, x: -x,
    Tan=lambda call, x: tan(x),
    Log1p=lambda call, x: log1p(x),
    Expm1=lambda call, x: expm1(x),
    Max=lambda call, *inputs: functools.reduce(Tensor.maximum, inputs),
    Min=lambda call, *inputs: functools.reduce(Tensor.minimum, inputs),
    Sum=lambda call, *inputs: add_n(*inputs),
    PRelu=lambda call, x, slope: x * slope.where(x < 0, 1),  # prelu would multiply 0 by the slope
    LeakyRelu=lambda call, x, *, alpha=0.01: op("leaky_relu", x, negative_slope=alpha),
    Elu=lambda call, x, *, alpha=1.0: op("elu", x, alpha=alpha),
    Celu=lambda call, x, *, alpha=1.0: op("celu", x, alpha=alpha),
)


@operator("Mean")
@in_compute_dtype
def mean(call: Call, *inputs: Tensor) -> Tensor:
    plain = add_n(*inputs) / len(inputs)
    # Dividing first cannot overflow, but it rounds more often, and it can underflow.
    return plain.where(abs(plain) < math.inf, add_n(*(x / len(inputs) for x in inputs)))


def _fmod(x: Tensor, y: Tensor) -> Tensor:
    """Return C's remainder, which has the sign of x."""
    if is_inexact(x.dtype):
        size = abs(x) % abs(y)
        return (-size).where(x < 0, size)
    rest = x % y  # abs would overflow at the lowest integer
    return (rest - y).where((rest != 0) & ((x < 0) != (y < 0)), rest)


def truncated_divide(x: Tensor, y: Tensor) -> Tensor:
    """Divide integers as C does, rounding toward 0."""
    # Where the signs differ, this moves x toward 0 by |y| - 1, which cannot overflow.
    step = (y + 1).where(y < 0, y - 1)
    return (x + step).where((x < 0) != (y < 0), x) // y


@operator("Div")
def divide(call: Call, x: Tensor, y: Tensor) -> Tensor:
    return x / y if is_inexact(x.dtype) else truncated_divide(x, y)


@operator("Mod")
def mod(call: Call, x: Tensor, y: Tensor, *, fmod: Flag = 0) -> Tensor:
    return _fmod(x, y) if fmod else x % y


def _float_to_integer_power(call: Call, x: Tensor, y: Tensor) -> Tensor:
    """Split y into two parts that x's dtype holds exactly, or an odd y could round to an even one.

    Both have y's sign, so neither power overflows unless their product does. Beyond 2^40, where
    float32 rounds the high part, that part stays even and its power is 0, 1 or infinity.
    """
    low = _fmod(y, y.constant(2**16))
    high, result = y - low, x ** low.astype(x.dtype)
    known = call.tracer.known(high)
    return result if known is not None and not known.any() else result * x ** high.astype(x.dtype)


def _integer_to_float_power(x: Tensor, y: Tensor) -> Tensor:
    """A whole power stays in integers: 3^6 in floats may be 728.99, which would be cut to 728."""
    exact = x ** y.astype(x.dtype)
    # Other powers need float64. Reading y spares a device without it, if there is none.
    if y.size <= MAX_READ_ELEMENTS and all(n % 1 == 0 and abs(n) < 64 for n in host_values(y)):
        return exact
    inexact = x.astype("float64") ** y.astype("float64")
    return exact.where((y == y.floor()) & (abs(y) < 64), inexact.astype(x.dtype))


@operator("Pow")
def power(call: Call, x: Tensor, y: Tensor) -> Tensor:
    """The result has the dtype of x, whatever that of y."""
    known = call.tracer.known(y) if y.size == 1 and y.ndim <= x.ndim else None
    if known is not None and known.item() in (2, 3):  # as in a norm or a gelu
        wide = widened(x)
        return (wide * wide if known.item() == 2 else wide * wide * wide).astype(x.dtype)
    if x.dtype == y.dtype:
        return x**y
    base, y = widened(x), widened(y)
    if is_inexact(x.dtype) == is_inexact(y.dtype):
        wider = np.promote_types(base.dtype, y.dtype)
        return (base.astype(wider) ** y.astype(wider)).astype(x.dtype)
    if is_inexact(x.dtype):
        return _float_to_integer_power(call, base, y).astype(x.dtype)
    return _integer_to_float_power(x, y)


@operator("Clip")
def clip(call: Call, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else x.maximum(low.reshape(()))
    return x if high is None else x.minimum(high.reshape(()))


@operator("IsInf")
def is_inf(
    call: Call, x: Tensor, *, detect_negative: Flag = 1, detect_positive: Flag = 1
) -> Tensor:
    if detect_negative and detect_positive:
        return op("isinf", x)
    return x == (-math.inf if detect_negative else math.inf if detect_positive else math.nan)


@operator("HardSigmoid")
def hard_sigmoid(call: Call, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return op("hardsigmoid", x, slope=alpha, offset=beta)


@operator("Selu")
def selu(call: Call, x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return op("selu", x, scale=gamma, alpha=alpha)


@operator("Gelu")
def gelu(call: Call, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return op("gelu", x, approximate=approximate == "tanh")


@operator("Swish")
def swish(call: Call, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    if alpha == 1:
        return op("silu", x)
    return (widened(x) * op("sigmoid", widened(x) * alpha)).astype(x.dtype)


# ONNX applies `round_mode` only to float8e8m0, which is refused.
@operator("Cast")
def cast(call: Call, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return (saturating_cast if saturate else Tensor.astype)(x, as_dtype(ELEMENT_TYPES[to]))


@operator("CastLike")
def cast_like(
    call: Call, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return (saturating_cast if saturate else Tensor.astype)(x, like.dtype)


@operator("Dropout")
def dropout(
    call: Call,
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int = 0,
) -> list[Tensor]:
    if call.number(training_mode) and (not isinstance(ratio, Tensor) or call.number(ratio)):
        raise NotFoundError("training_mode with a ratio above 0 is not implemented: it is random.")
    return [x, call.constant(True).full(1, x.shape)] if call.has_output(1) else [x]
