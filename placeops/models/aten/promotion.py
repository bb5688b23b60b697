"""torch's type promotion. Our ops cast nothing, so each entry's operands are cast here."""

import functools
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    SMALL_INT_DTYPES,
    DType,
    as_dtype,
    compute_dtype,
    is_complex,
    is_inexact,
    is_symbolic,
    rounded,
)

from ..lowering.table import Call

_NUMBERS = {bool: "bool", int: "int64", float: "float32", complex: "complex64"}


def tensor_of(call: Call, x: Any, dtype: DType) -> Tensor:
    """A tensor, a number or a symbolic size, in this dtype."""
    return x.astype(dtype) if isinstance(x, Tensor) else call.constant(x, dtype)


def _dtype_of(x: Any) -> DType:
    return x.dtype if isinstance(x, Tensor) else as_dtype(_NUMBERS[x.__class__])


def _priority(x: Any) -> tuple[int, int]:
    dtype = _dtype_of(x)
    kind = (dtype.kind != "b") + is_inexact(dtype) + is_complex(dtype)
    return kind, (1 + bool(x.ndim) if isinstance(x, Tensor) else 0)


def _holding_both(a: DType, b: DType) -> DType:
    if a != b and is_inexact(a):
        a, b = compute_dtype(a), compute_dtype(b)
    return a if a == b else np.promote_types(a, b)


def result_type(*operands: Any) -> DType:
    """The highest kind wins. Within it, tensors with axes outrank scalars, and those numbers."""
    highest = max(map(_priority, operands))
    return functools.reduce(
        _holding_both, (_dtype_of(x) for x in operands if _priority(x) == highest)
    )


def arithmetic_dtype(dtype: DType) -> DType:
    """Masks and small integers have no arithmetic of their own."""
    return as_dtype("int32") if dtype.name in (*SMALL_INT_DTYPES, "bool") else dtype


def operands(call: Call, *given: Any, wide: bool = False) -> list[Tensor]:
    """The operands of arithmetic that gives the node's dtype.

    A 16-bit float is widened for a formula of several steps, which is `wide`, and where it would
    round one of the numbers.
    """
    dtype = call.dtype
    numbers = [x for x in given if not isinstance(x, Tensor)]
    if compute_dtype(dtype) != dtype and not wide:
        wide = any(is_symbolic(x) or float(rounded(x, dtype)) != x for x in numbers)
    work = arithmetic_dtype(compute_dtype(dtype) if wide else dtype)
    # Only floats are given more digits: an integer wraps around to the node's dtype first.
    exact = (x if is_inexact(dtype) else tensor_of(call, x, dtype) for x in given)
    return [tensor_of(call, x, work) for x in exact]
