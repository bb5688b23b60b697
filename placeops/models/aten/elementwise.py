"""Arithmetic, comparisons and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

from placeops.program import Tensor
from placeops.registry import always_equal, is_inexact

from ..lowering.common import op
from ..lowering.formulas import fmod, truncated_divide
from ..lowering.gradients import gradients
from ..lowering.table import Call
from .entries import ENTRIES, entry
from .promotion import operands, result_type, tensor_of


def _one_op(kinds: str, name: str) -> None:
    entry(kinds)(lambda *given, call: op(name, *operands(call, *given)))


def _formula(kinds: str, function: Callable[..., Tensor]) -> None:
    entry(kinds)(lambda *given, call: function(*operands(call, *given, wide=True)))


def _both(name: str) -> str:
    return f"{name}.Tensor {name}.Scalar"


_SAME_NAME = """abs acos acosh asin asinh atan atan2 atanh cos cosh erf exp expm1 log log1p maximum
minimum reciprocal rsqrt sigmoid sin sinh sqrt tan tanh silu mish hardswish"""
for _name in _SAME_NAME.split():
    _one_op(_name, _name)

_one_op(_both("mul"), "multiply")
_one_op(f"{_both('div')} {_both('true_divide')}", "divide")
_one_op(f"{_both('remainder')} remainder.Scalar_Tensor", "remainder")
_one_op("pow.Tensor_Tensor pow.Scalar", "pow")
_one_op("floor_divide", "floor_divide")
entry("neg")(lambda x, *, call: -operands(call, x)[0])
_formula("log2", lambda x: x.log() / math.log(2))
_formula("log10", lambda x: x.log() / math.log(10))
# torch's sign of NaN is 0.
_formula("sign", lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))
_formula("exp2", lambda x: 2**x)
_formula("ldexp.Tensor", lambda x, n: x * 2 ** (half := (n / 2).floor()) * 2 ** (n - half))
_formula("angle", lambda x: x.constant(math.pi).where(x < 0, x.where(x != x, 0)))
_formula("fmax", lambda x, y: x.where((x >= y) | (y != y), y))
_formula("fmin", lambda x, y: x.where((x <= y) | (y != y), y))
ENTRIES.entry("prims.fma")(
    lambda *given, call: (x := operands(call, *given, wide=True))[0] * x[1] + x[2]
)


def _erfc(x: Tensor) -> Tensor:
    """1 - erf(x) cancels in the tail, which gelu has in full: gelu(z) = z erfc(-z / √2) / 2."""
    z = x.maximum(0.5) * -math.sqrt(2)
    return (op("gelu", z) * 2 / z).where(x > 0.5, 1 - x.erf())


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = abs(x).maximum(abs(y)), abs(x).minimum(abs(y))
    length = large * (1 + (small / large.where(large > 0, 1)) ** 2).sqrt()
    return length.where(~(op("isinf", x) | op("isinf", y)), math.inf)


def _is_signed(x: Tensor) -> Tensor:
    """1 / x tells the zeros apart. No op reads the sign of NaN, which counts as positive."""
    return (x < 0) | (1 / x < 0) if is_inexact(x.dtype) else x.astype("int64") < 0


_formula("erfc", _erfc)
_formula("hypot", _hypot)
_formula(_both("copysign"), lambda x, y: (-abs(x)).where(_is_signed(y), abs(x)))
entry("signbit")(_is_signed)


def _rounding(name: str, x: Tensor) -> Tensor:
    return op(name, x) if is_inexact(x.dtype) else x


def _trunc(x: Tensor) -> Tensor:
    return op("ceil", x).where(x < 0, x.floor()) if is_inexact(x.dtype) else x


for _name in ("floor", "ceil", "round"):
    entry(_name)(functools.partial(_rounding, _name))
entry("trunc")(_trunc)


@entry("round.decimals")
def _round(x: Tensor, *, decimals: int, call: Call) -> Tensor:
    x, scale = operands(call, x, 10.0 ** abs(decimals), wide=True)
    return op("round", x * scale) / scale if decimals >= 0 else op("round", x / scale) * scale


def _sum(name: str, x: Any, y: Any, *, alpha: Any, call: Call) -> Tensor:
    if always_equal(alpha, 1):
        return op(name, *operands(call, x, y))
    x, y, alpha = operands(call, x, y, alpha, wide=True)
    return op(name, x, y * alpha)


entry(_both("add"))(functools.partial(_sum, "add"))
entry(_both("sub"))(functools.partial(_sum, "subtract"))


_formula(_both("fmod"), fmod)


@entry("div.Tensor_mode div.Scalar_mode")
def _divide(x: Any, y: Any, *, rounding_mode: str | None, call: Call) -> Tensor:
    a, b = operands(call, x, y)
    if rounding_mode != "trunc":
        return a // b if rounding_mode else a / b
    return _trunc(a / b) if is_inexact(a.dtype) else truncated_divide(a, b)


@entry("pow.Tensor_Scalar")
def _power(x: Tensor, exponent: Any, *, call: Call) -> Tensor:
    base, power = operands(call, x, exponent)
    if is_inexact(base.dtype) and exponent in (0.5, -0.5):  # which differ from pow at -inf
        return op("sqrt" if exponent > 0 else "rsqrt", base)
    return base if exponent == 1 else base**2 if exponent == 2 else base**power


@entry("clamp clamp.Tensor hardtanh")
def _clamp(x: Tensor, low: Any, high: Any, *, call: Call) -> Tensor:
    x = x.astype(call.dtype)
    x = x if low is None else x.maximum(tensor_of(call, low, x.dtype))
    return x if high is None else x.minimum(tensor_of(call, high, x.dtype))


@entry("where.self")
def _where(condition: Tensor, x: Tensor, y: Tensor, *, call: Call) -> Tensor:
    return x.astype(call.dtype).where(condition.astype(bool), y.astype(call.dtype))


# Comparisons and masks


def _compare(name: str, x: Any, y: Any, *, call: Call) -> Tensor:
    dtype = result_type(x, y)
    return op(name, tensor_of(call, x, dtype), tensor_of(call, y, dtype))


for _kind, _name in {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater_than",
    "ge": "greater_equal",
}.items():
    entry(_both(_kind))(functools.partial(_compare, _name))


def _test(name: str, x: Tensor) -> Tensor:
    return op(name, x) if is_inexact(x.dtype) else x.constant(0).astype(bool).full(0, x.shape)


def _logical(name: str, *given: Tensor) -> Tensor:
    return op(f"logical_{name}", *(x.astype(bool) for x in given))


def _bitwise(name: str, *given: Any, call: Call) -> Tensor:
    if call.dtype == bool:
        return _logical(name, *(tensor_of(call, x, call.dtype) for x in given))
    return op(f"bitwise_{name}", *operands(call, *given))


for _name in ("isnan", "isinf"):
    entry(_name)(functools.partial(_test, _name))
for _name in ("and", "or", "xor", "not"):
    entry(f"logical_{_name}")(functools.partial(_logical, _name))
    _kinds = "bitwise_not" if _name == "not" else _both(f"bitwise_{_name}")
    entry(_kinds)(functools.partial(_bitwise, _name))
for _name, _dunder in {"left": "__lshift__", "right": "__rshift__"}.items():
    _kind = f"bitwise_{_name}_shift"
    _one_op(f"{_kind}.Tensor {_kind}.Tensor_Scalar {_kind}.Scalar_Tensor {_both(_dunder)}", _kind)


# Activations


@entry("relu")
def _relu(x: Tensor) -> Tensor:
    return op("relu", x) if is_inexact(x.dtype) else x.maximum(0)


@entry("gelu")
def _gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return op("gelu", x, approximate=approximate == "tanh")


@entry("gelu_backward")
def _gelu_backward(grad: Tensor, x: Tensor, *, approximate: Literal["none", "tanh"]) -> Any:
    return gradients(functools.partial(_gelu, approximate=approximate), [x], grad)


entry("silu_backward")(lambda grad, x: gradients(functools.partial(op, "silu"), [x], grad))
entry("leaky_relu")(lambda x, slope: op("leaky_relu", x, negative_slope=slope))


@entry("soft_margin_loss_backward")
def _soft_margin_backward(
    grad: Tensor, x: Tensor, y: Tensor, reduction: int, *, call: Call
) -> Tensor:
    """torch's rule has sigmoid(x y) - 1, which cancels. The reduction 1 is the mean."""
    grad, x, y = operands(call, grad, x, y, wide=True)
    return -y * op("sigmoid", -x * y) * (grad / x.size if reduction == 1 else grad)


@entry("elu")
def _elu(x: Tensor, alpha: float, scale: float, input_scale: float, *, call: Call) -> Tensor:
    (x,) = operands(call, x, wide=True)
    return (x * scale).where(x > 0, op("expm1", x.minimum(0) * input_scale) * (alpha * scale))
