"""Counter-based random numbers: element i is a pure function of the seed, the key and i.

Its bits are Threefry-2x32 with 20 rounds (Salmon and others, 2011), in int32, which wraps around
in the same way on every device.
"""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    Accuracy,
    Array,
    DType,
    DTypeAttr,
    FloatAttr,
    Input,
    IntAttr,
    IntListAttr,
    Output,
    Shape,
    TensorMeta,
    as_dtype,
    compute_dtype,
    fixed_dtype,
    float_info,
    register_composite,
    require,
    rounded,
)

from ..casekit import empty, invalid, ordinary, ragged
from ..common.shorthand import define
from ..primitives.common import arange
from .bitwise import bitwise_and, xor
from .transcendental import finite_log1p

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def _top_bits(word: Tensor, count: int) -> Tensor:
    return bitwise_and(word // 2 ** (32 - count), 2**count - 1)


def _threefry(key: tuple[Tensor, Tensor], a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The two words for the counter (a, b)."""
    keys = (*key, xor(xor(*key), a.constant(_PARITY)))
    a, b = a + keys[0], b + keys[1]
    for k in range(1, 6):
        for rotation in _ROTATIONS[(k - 1) % 2]:
            a = a + b
            b = xor(a, b * 2**rotation + _top_bits(b, rotation))
        a, b = a + keys[k % 3], b + (keys[(k + 1) % 3] + k)
    return a, b


def _words(ctx: Any, key: Tensor | None, shape: Shape, seed: int) -> tuple[Tensor, Tensor]:
    """Two random words for each element. Its counter is the key's last number, and its position."""
    high, low = (ctx.constant(np.array(x % 2**32).astype(np.int32)) for x in (seed >> 32, seed))
    stream = position = high.constant(0)
    if key is not None:
        *others, stream = key.reshape(key.size)
        high = sum(others, high)
    for size in shape:  # a range for each axis, so that no constant is as large as the result
        position = position[..., None] * size + arange(high, 0, size, dtype="int32")
    return _threefry((high, low), stream, position)


def _inner_bounds(low: float, high: float, dtype: DType) -> tuple[float, float]:
    """The first and last values of the dtype from `low`, and below `high`, as it rounds those."""
    first, end = (np.asarray(rounded(each, dtype)) for each in (low, high))
    return float(first), float(np.nextafter(end, first))


def _infer(key: TensorMeta | None, *, shape: Shape, dtype: str, seed: int, **numbers: float) -> Any:
    require(key is None or key.shape in ((), (1,), (2,), (-1,)), "key must be one or two numbers.")
    require(math.prod(shape) < 2**31, "one call draws fewer than 2^31 numbers; use several keys.")
    for name, value in numbers.items():
        require(
            abs(value) <= float(float_info(as_dtype(dtype)).max),
            f"{dtype} cannot hold {name}={value}.",
        )
    require(numbers.get("min", 0) <= numbers.get("max", 0), "min must not be above max.")
    return shape


def _uniform_scale(call: SimpleNamespace) -> dict[str, Array]:
    """A number beyond the last value below max is moved there, which is more than a rounding."""
    dtype = as_dtype(call.dtype)
    moved = np.maximum(call.out - _inner_bounds(call.min, call.max, dtype)[1], 0)
    return {"out": abs(call.min) + abs(call.max) + moved / float_info(compute_dtype(dtype)).eps / 8}


def _family(*attrs: FloatAttr) -> dict[str, Any]:
    first, second = (each.name for each in attrs)
    # fmt: off
    return {
        "inputs": [Input("key", "One or two numbers. Each value of them gives another stream, so one Program can draw anew at each call.", dtype=fixed_dtype("int32"), optional=True)],
        "attrs": [
            IntListAttr("shape", "The result's shape, of fewer than 2^31 elements.", minimum=0),
            *attrs,
            IntAttr("seed", "Equal seeds give equal numbers. Unlike in Paddle, so does 0.", default=0),
            DTypeAttr("dtype", "The result's dtype.", choices=FLOAT_DTYPES, default="float32"),
        ],
        "outputs": [Output("out", "Of that shape and dtype.")],
        "key": "dtype",
        "infer_shape": _infer,
        "cases": [
            ordinary("matrix", shape=(4, 32), seed=7),
            ragged("keyed", key=np.array([3, -1], np.int32), shape=(3, 37), seed=-(2**40), **{first: 2, second: 5}),
            empty("no_elements", shape=(2, 0)),
            invalid("long_key", "one or two", key=np.zeros(3, np.int32), shape=(2,)),
        ],
    }
    # fmt: on


# fmt: off
NAMES = (
    define(
        "uniform",
        "Random numbers from min, and below max. They have the same bits on every device.",
        like=_family(FloatAttr("min", "The lower bound.", default=-1), FloatAttr("max", "The upper bound, which is left out.", default=1)),
        accuracy=Accuracy(_uniform_scale),
    ),
    define(
        "gaussian",
        "Normal random numbers. Devices agree in them up to the rounding of log and cos.",
        like=_family(FloatAttr("mean", "The mean.", default=0), FloatAttr("std", "The standard deviation.", default=1, minimum=0)),
        accuracy=Accuracy(lambda call: {"out": abs(call.mean) + 7 * call.std}),  # the largest radius
    ),
)
# fmt: on


@register_composite("placeops::uniform")
def _uniform(
    ctx: Any, key: Tensor | None, *, shape: Shape, seed: int, dtype: str, **bounds: float
) -> Tensor:
    (a, b), wide = _words(ctx, key, shape, seed), compute_dtype(as_dtype(dtype))
    unit = _top_bits(a, 24).astype(wide) * 2.0**-24
    if dtype == "float64":
        unit = unit + _top_bits(b, 29).astype(wide) * 2.0**-53
    low, high = bounds["min"], bounds["max"]
    first, last = _inner_bounds(low, high, as_dtype(dtype))
    # high - low could overflow. Rounding could reach either bound, or pass it.
    return (low * (1 - unit) + high * unit).maximum(first).minimum(last)


@register_composite("placeops::gaussian")
def _gaussian(
    ctx: Any, key: Tensor | None, *, shape: Shape, seed: int, dtype: str, mean: float, std: float
) -> Tensor:
    """Box and Muller's sqrt(-2 log u) cos(2 pi v)."""
    wide = compute_dtype(as_dtype(dtype))
    u, v = ((word.astype(wide) + 0.5) * 2.0**-32 for word in _words(ctx, key, shape, seed))
    # A negative u stands for 1 + u, whose low bits the sum would lose.
    log = abs(u).log().where(u > 0, finite_log1p(u))
    return (-2 * log).sqrt() * (v * (2 * math.pi)).cos() * std + mean
