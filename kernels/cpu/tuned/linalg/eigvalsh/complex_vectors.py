"""Real or complex vectors as (re, im) pairs, kept in scratch arrays of LANES floats to a slot.

`cx` says whether they are complex. It is a constant once these are inlined, so that for real
matrices all work on imaginary parts compiles away.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from ...runtime.jit import inlined
from ...vector.simd import LANES, Vector, load, store, zeros

Number = Any


@intrinsic
def is_complex(_: Any, array: Any) -> Any:
    answer = isinstance(array.dtype, types.Complex)
    return types.boolean(array), lambda context, *_: context.get_constant(types.boolean, answer)


@inlined
def get(array: Any, slot: int) -> Vector:
    return load(array, slot * LANES, LANES)


@inlined
def put(array: Any, slot: int, vector: Vector) -> None:
    store(array, slot * LANES, LANES, vector)


@inlined
def get_number(cx: bool, array: Any, index: int) -> Number:
    return (
        (get(array, 2 * index), get(array, 2 * index + 1))
        if cx
        else (get(array, index), zeros(array))
    )


@inlined
def put_number(cx: bool, array: Any, index: int, number: Number) -> None:
    put(array, 2 * index if cx else index, number[0])
    if cx:
        put(array, 2 * index + 1, number[1])


@inlined
def add_product(cx: bool, total: Number, a: Number, b: Number) -> Number:
    if cx:
        return total[0] + a[0] * b[0] - a[1] * b[1], total[1] + a[0] * b[1] + a[1] * b[0]
    return total[0] + a[0] * b[0], total[1]


@inlined
def conjugate(a: Number) -> Number:
    return a[0], -a[1]


@inlined
def negative(a: Number) -> Number:
    return -a[0], -a[1]
