"""What the primitives' definitions share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    COMPLEX_DTYPES,
    DTYPES,
    FLOAT8_DTYPES,
    FLOAT_DTYPES,
    INT_DTYPES,
    SMALL_INT_DTYPES,
    STORAGE_DTYPES,
    Accuracy,
    Array,
    Case,
    DType,
    Output,
    fixed_dtype,
    is_symbolic,
    require_host_memory,
)

INEXACT = FLOAT_DTYPES + COMPLEX_DTYPES
NUMBERS = FLOAT_DTYPES + INT_DTYPES
NUMBERS_OR_MASKS = (*NUMBERS, "bool")
ORDERED = NUMBERS_OR_MASKS + STORAGE_DTYPES
EVERY_FLOAT = FLOAT_DTYPES + FLOAT8_DTYPES
EVERY_INTEGER = INT_DTYPES + SMALL_INT_DTYPES
EVERY_DTYPE = tuple(DTYPES)
MASK = Output("out", "True at each element for which that holds.", dtype=fixed_dtype("bool"))
EXACT = Accuracy(lambda call: {"out": 0.0}, exact_specials=True)


def positions_in(taken: range) -> Array:
    """The range as an int64 array, after checking that a few such arrays fit in memory."""
    require_host_memory(4 * 8 * len(taken))
    return np.arange(taken.start, taken.stop, taken.step, dtype=np.int64)


def arange(like: Tensor, start: int, end: int, step: int = 1, dtype: Any = "int64") -> Tensor:
    """A range in the trace of `like`: a constant, or an instruction if a size in it is symbolic."""
    if not is_symbolic([start, end, step]):
        return like.constant(positions_in(range(start, end, step)).astype(dtype))
    return like.arange(start, end, step, dtype=dtype)


def every_code(rng: Any, dtype: DType) -> Array:
    """A recipe for all 256 values of an 8-bit dtype. For int16, each byte takes each value."""
    codes = np.arange(256, dtype=np.uint8)
    return np.stack([codes[::-1], codes], 1)[:, -dtype.itemsize :].ravel().view(dtype)


def along(axis: int, *bounds: int | None) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(*bounds))


def only_for(dtypes: Sequence[str], *cases: Case) -> list[Case]:
    return [case.only(*(x for x in case.dtypes or dtypes if x in dtypes)) for case in cases]
