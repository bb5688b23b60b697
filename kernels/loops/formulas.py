"""What each elementwise primitive means for scalars, edge cases included.

A primitive that is not here, such as exp, is the function of that name in C's mathematics.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from .code import Value, bits_of, call, shortcut, where
from .formats import carrier, convert, decode, encode

_EXACT_QUOTIENTS = {"float32": 2.0**23, "float64": 2.0**52}


def _wrapping(function: Callable[..., Value]) -> Callable[..., Value]:
    """Signed overflow is undefined in C, so integers are added and multiplied as unsigned ones."""

    def formula(x: Value, *others: Value) -> Value:
        if x.is_float:
            return function(x, *others)
        return function(*(each.to(f"u{x.dtype}") for each in (x, *others))).to(x.dtype)

    return formula


add, subtract = _wrapping(operator.add), _wrapping(operator.sub)
multiply, negate = _wrapping(operator.mul), _wrapping(operator.neg)


def _or_nan(picks_x: Value, x: Value, y: Value) -> Value:
    return where(picks_x | x.differs(x) if x.is_float else picks_x, x, y)


def maximum(x: Value, y: Value) -> Value:
    return _or_nan(x > y, x, y)


def _fmod(x: Value, y: Value) -> Value:
    """Exact. A small quotient is rounded to the right whole number, or to one more."""
    a, b = abs(x), abs(y)
    quotient = where(b < math.inf, a / b, b)
    rest = call("fma", -call("floor", quotient), b, a)
    rest = call("copysign", where(rest < 0, rest + b, rest), x)
    return shortcut(quotient < _EXACT_QUOTIENTS[x.dtype], rest, lambda: call("fmod", x, y))


def _divmod(x: Value, y: Value) -> tuple[Value, Value]:
    """As Python's: the quotient is rounded down, and the remainder has the sign of y."""
    if not x.is_float:  # the hardware traps on 0, and on the lowest integer over -1
        is_trap = y.equals(0) | y.equals(-1)
        divisor = where(is_trap, 1, y)
        quotient = x / divisor
        rest = x - quotient * divisor
        borrows = rest.differs(0) & (rest < 0).differs(y < 0)
        quotient = where(is_trap, multiply(x, y), quotient - borrows.to(x.dtype))
        return quotient, rest + where(borrows, y, 0)
    # floor(x / y) is wrong where the quotient rounds up to a whole number.
    rest = _fmod(x, y)
    borrows = rest.differs(0) & (rest < 0).differs(y < 0)
    near = (x - rest) / y - borrows.to(x.dtype)
    whole = call("floor", near)
    whole = call("copysign", whole + (near - whole > 0.5).to(x.dtype), x / y)
    return where(y.equals(0), x / y, whole), call("copysign", where(borrows, rest + y, rest), y)


def _power(x: Value, y: Value) -> Value:
    if x.is_float:
        return shortcut(y.equals(2), x * x, lambda: call("pow", x, y))
    code, is_fraction = x.code, (y < 0) & x.differs(1) & x.differs(-1)
    power, square = code.holding(where(is_fraction, 0, x.like(1))), code.holding(x)
    exponent = code.holding(where(y < 0, y & 1, y))
    with code.loop(0, bits_of(x.dtype) - 1), code.when(exponent.get().differs(0)):
        is_odd = (exponent.get() & 1).equals(1)
        power.set(where(is_odd, multiply(power.get(), square.get()), power.get()))
        square.set(multiply(square.get(), square.get()))
        exponent.set(exponent.get() >> 1)
    return power.get()


FORMULAS: dict[str, Callable[..., Value]] = {
    "add": add,
    "subtract": subtract,
    "multiply": multiply,
    "negate": negate,
    "divide": operator.truediv,
    "div_no_nan": lambda x, y: where(y.equals(0), 0, x / y),
    "floor_divide": lambda x, y: _divmod(x, y)[0],
    "remainder": lambda x, y: _divmod(x, y)[1],
    "pow": _power,
    "bitwise_and": operator.and_,
    "maximum": maximum,
    "minimum": lambda x, y: _or_nan(x < y, x, y),
    "equal": Value.equals,
    "less": operator.lt,
    "abs": lambda x: abs(x) if x.is_float else where(x < 0, negate(x), x),
}

COSTS = {"divide": 6, "div_no_nan": 6, "sqrt": 8, "remainder": 16, "floor_divide": 32, "pow": 64}
COSTS |= dict.fromkeys(["exp", "log", "sin", "cos", "erf", "tanh"], 16)
"""An element takes a CPU about as long as streaming this many bytes. Other ops are nearly free."""


def evaluate(op: str, operands: Sequence[Value], dtypes: Sequence[str], dtype: str) -> Value:
    """One node. Its operands, which have these `dtypes`, and its result are held values."""
    x = operands[0]
    if op == "where":  # what only moves a value keeps its bits, even a NaN's
        return where(x.differs(0), *operands[1:])
    if op == "cast" and dtypes[0] == dtype:
        return x
    if op == "zero":
        return x.code.constant(0, carrier(dtype))
    if op == "from_bits":  # of an INDEX, for a number that is an argument
        held = carrier(dtype)
        return x.to(f"uint{bits_of(held)}").view(held) if held.startswith("float") else x.to(held)
    values = list(map(decode, operands, dtypes))
    if op == "cast":
        return encode(convert(values[0], dtype), dtype)
    return encode(FORMULAS.get(op, functools.partial(call, op))(*values), dtype)
