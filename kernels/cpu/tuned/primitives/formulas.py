"""Each elementwise primitive, on vectors. A mask is 1 or 0 in each lane."""

import math
from typing import Any

from ..runtime.jit import inlined
from ..vector import simd
from ..vector.simd import Vector, constant, copysign, where, widen
from . import lanes
from .transcendental import cos, erf, exp, log, sin, tanh

_ONE = constant(1, 1)
_EXACT_QUOTIENTS = constant(2.0**23, 2.0**52)


@inlined
def cast(x: Vector) -> Vector:
    return x


@inlined
def add(x: Vector, y: Vector) -> Vector:
    return x + y


@inlined
def subtract(x: Vector, y: Vector) -> Vector:
    return x - y


@inlined
def multiply(x: Vector, y: Vector) -> Vector:
    return x * y


@inlined
def divide(x: Vector, y: Vector) -> Vector:
    return x / y


@inlined
def div_no_nan(x: Vector, y: Vector) -> Vector:
    return where(lanes.equal(y, 0), 0, x / y)


@inlined
def maximum(x: Vector, y: Vector) -> Vector:
    return where(lanes.equal(x, x), simd.maximum(y, x), x)


@inlined
def minimum(x: Vector, y: Vector) -> Vector:
    return where(lanes.equal(x, x), simd.minimum(y, x), x)


@inlined
def equal(x: Vector, y: Vector) -> Vector:
    return where(lanes.equal(x, y), _ONE(x), 0)


@inlined
def less(x: Vector, y: Vector) -> Vector:
    return where(x < y, _ONE(x), 0)


@inlined
def choose(condition: Vector, x: Vector, y: Vector) -> Vector:
    return where(condition > 0, x, y)


@inlined
def absolute(x: Vector) -> Vector:
    return abs(x)


@inlined
def floor(x: Vector) -> Vector:
    return lanes.floor(x)


@inlined
def sqrt(x: Vector) -> Vector:
    return simd.sqrt(x)


@inlined
def _fmod(x: Vector, y: Vector) -> Vector:
    """Exact. A small quotient is rounded to the right whole number, or to one more."""
    a, b = abs(x), abs(y)
    quotient = where(b < math.inf, a / b, b)
    if not lanes.every(quotient < _EXACT_QUOTIENTS(x)):
        return lanes.libm_fmod(x, y)
    rest = lanes.fma(-lanes.floor(quotient), b, a)
    return copysign(where(rest < 0, rest + b, rest), x)


@inlined
def remainder(x: Vector, y: Vector) -> Vector:
    rest = _fmod(x, y)
    rest = where(rest * copysign(_ONE(y), y) < 0, rest + y, rest)
    return copysign(rest, y)


@inlined
def floor_divide(x: Vector, y: Vector) -> Vector:
    """As Python's: floor(x / y) is wrong where the quotient rounds up to a whole number."""
    rest = _fmod(x, y)
    near = (x - rest) / y
    near = where(rest * copysign(_ONE(y), y) < 0, near - 1, near)
    whole = lanes.floor(near)
    whole = where(near - whole > 0.5, whole + 1, whole)
    return where(lanes.equal(y, 0), x / y, copysign(whole, x / y))


@inlined
def power(x: Vector, y: Vector) -> Vector:
    """For float32, in float64, since exp magnifies the rounding of y log |x|."""
    if lanes.every(lanes.equal(y, 2)):
        return x * x
    if lanes.every(lanes.equal(y, 3)):
        return simd.narrow(widen(x) * widen(x) * widen(x), x)
    size = simd.narrow(exp(widen(y) * log(widen(abs(x)))), x)
    size = where(lanes.equal(abs(x), 1), where(lanes.equal(y, y), _ONE(x), y), size)
    signed = where(lanes.equal(y - 2 * lanes.floor(y / 2), 1), copysign(size, x), size)
    fractional = where(x < 0, where(x > -math.inf, math.nan, size), size)
    result = where(lanes.equal(lanes.floor(y), y), signed, fractional)
    return where(lanes.equal(y, 0), 1, where(lanes.equal(x, 1), x, result))


FORMULAS: dict[str, Any] = {
    each.__name__: each
    for each in (
        *(cast, add, subtract, multiply, divide, div_no_nan, remainder, floor_divide),
        *(maximum, minimum, equal, less, floor, sqrt, exp, log, sin, cos, erf, tanh),
    )
} | {"abs": absolute, "pow": power, "where": choose}
"""By the op's name."""
