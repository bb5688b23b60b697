"""Arithmetic, comparisons, activations and casts."""

import functools
import math
from typing import Literal

import numpy as np

from placeops.program import Tensor
from placeops.registry import NotFoundError, as_dtype, is_inexact

from ..lowering import formulas
from ..lowering.common import (
    host_values,
    in_int32,
    op,
)
from ..lowering.formulas import add_n, in_compute_dtype, saturating_cast, through_floats, widened
from ..lowering.quantization import code_type
from ..lowering.table import Call, Flag
from ..tracer import MAX_READ_ELEMENTS
from .entries import ELEMENT_TYPES, entry, one_to_one

one_to_one("Abs Ceil Cos Exp Floor Log Reciprocal Round Sign Sin Sqrt Tanh IsNaN")
one_to_one("HardSwish Mish Sigmoid Softplus Softsign Relu Add Where Equal Less")
one_to_one("Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh Log1p Expm1")
one_to_one("BitwiseAnd", ours="bitwise_and")
one_to_one("BitwiseOr", ours="bitwise_or")
one_to_one("BitwiseXor", ours="bitwise_xor")
one_to_one("BitwiseNot", ours="bitwise_not")
one_to_one("Elu Celu", "alpha")
one_to_one("Sub", ours="subtract")
one_to_one("Mul", ours="multiply")
one_to_one("LessOrEqual", ours="less_equal")
one_to_one("Greater", ours="greater_than")
one_to_one("GreaterOrEqual", ours="greater_equal")
one_to_one("And", ours="logical_and")
one_to_one("Or", ours="logical_or")
one_to_one("Xor", ours="logical_xor")
one_to_one("Not", ours="logical_not")
entry("Identity")(lambda x: x)
entry("Erf")(through_floats(Tensor.erf))
entry("ThresholdedRelu")(lambda x, *, alpha=1.0: x.where(x > alpha, 0))
entry("Neg")(in_int32(lambda x: -x))
entry("Max")(lambda *inputs: functools.reduce(Tensor.maximum, inputs))
entry("Min")(lambda *inputs: functools.reduce(Tensor.minimum, inputs))
entry("Sum")(add_n)
entry("PRelu")(lambda x, slope: x * slope.where(x < 0, 1))  # prelu would multiply 0 by the slope
entry("LeakyRelu")(lambda x, *, alpha=0.01: op("leaky_relu", x, negative_slope=alpha))


@entry("BitShift")
@in_int32
def bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return op(f"bitwise_{direction.lower()}_shift", x, y)


@entry("Mean")
@in_compute_dtype
def mean(*inputs: Tensor) -> Tensor:
    plain = add_n(*inputs) / len(inputs)
    # Dividing first cannot overflow, but it rounds more often, and it can underflow.
    return plain.where(abs(plain) < math.inf, add_n(*(x / len(inputs) for x in inputs)))


@entry("Div")
@in_int32
def divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if is_inexact(x.dtype) else formulas.truncated_divide(x, y)


@entry("Mod")
@in_int32
def mod(x: Tensor, y: Tensor, *, fmod: Flag = 0) -> Tensor:
    return formulas.fmod(x, y) if fmod else x % y


def _float_to_integer_power(call: Call, x: Tensor, y: Tensor) -> Tensor:
    """Split y into two parts that x's dtype holds exactly, or an odd y could round to an even one.

    Both have y's sign, so neither power overflows unless their product does. Beyond 2^40, where
    float32 rounds the high part, that part stays even and its power is 0, 1 or infinity.
    """
    low = formulas.fmod(y, y.constant(2**16))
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


@entry("Pow")
def power(x: Tensor, y: Tensor, *, call: Call) -> Tensor:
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


@entry("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    low, high = (each.reshape(()) if isinstance(each, Tensor) else each for each in (min, max))
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@entry("Shrink")
@through_floats
def shrink(x: Tensor, *, bias: float = 0, lambd: float = 0.5) -> Tensor:
    return (x + bias).where(x < -lambd, (x - bias).where(x > lambd, 0))


@entry("IsInf")
def is_inf(x: Tensor, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Tensor:
    if detect_negative and detect_positive:
        return op("isinf", x)
    return x == (-math.inf if detect_negative else math.inf if detect_positive else math.nan)


@entry("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return op("hardsigmoid", x, slope=alpha, offset=beta)


@entry("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return op("selu", x, scale=gamma, alpha=alpha)


@entry("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return op("gelu", x, approximate=approximate == "tanh")


@entry("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    if alpha == 1:
        return op("silu", x)
    return (widened(x) * op("sigmoid", widened(x) * alpha)).astype(x.dtype)


# ONNX applies `round_mode` only to float8e8m0, which is refused.
@entry("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return (saturating_cast if saturate else Tensor.astype)(x, as_dtype(ELEMENT_TYPES[to]))


@entry("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if (name := code_type(like)) != like.dtype.name:
        raise NotFoundError(f"a cast to {name} is not implemented.")
    return (saturating_cast if saturate else Tensor.astype)(x, like.dtype)
