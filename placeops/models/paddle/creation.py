"""Ops that make a tensor from attributes or from another's shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import compute_dtype, is_inexact, rounded

from ..lowering.common import (
    positions,
    range_of,
    require_sizes,
    require_table,
)
from ..lowering.table import Call, Float, Int, Ints
from .encoding import dtype_named
from .entries import entry


def _constant(call: Call, values: Any, dtype: str) -> Tensor:
    return call.constant(values, dtype_named(dtype))


@entry("full")
def _full(*, call: Call, shape: Sequence[int], value: float, dtype: str) -> Tensor:
    require_sizes(shape)
    return _constant(call, value, dtype).broadcast_to(tuple(shape))


@entry("full_with_tensor")
def _full_with_tensor(value: Tensor, shape: Ints, *, dtype: str) -> Tensor:
    require_sizes(shape)
    return value.reshape(()).astype(dtype_named(dtype)).broadcast_to(tuple(shape))


@entry("full_like")
def _full_like(x: Tensor, value: Tensor, *, dtype: str) -> Tensor:
    dtype = x.dtype.name if dtype.startswith("Undefined") else dtype
    return _full_with_tensor(value, list(x.shape), dtype=dtype)


@entry("full_batch_size_like")
def _full_batch_size_like(
    x: Tensor,
    *,
    call: Call,
    shape: list[int],
    dtype: str,
    value: float,
    input_dim_idx: int,
    output_dim_idx: int,
) -> Tensor:
    # For 2 ** x, Paddle saves x's shape with all of its unknown sizes.
    sizes = [x.shape[axis] if size == -1 else size for axis, size in enumerate(shape)]
    sizes[output_dim_idx] = x.shape[input_dim_idx]
    return _full(call=call, shape=sizes, value=value, dtype=dtype)


entry("full_int_array")(lambda *, call, value, dtype: _constant(call, value, dtype))
entry("shape64")(lambda x, *, call: call.constant(x.shape, "int64"))
entry("shape")(lambda x, *, call: call.constant(x.shape, "int32"))
entry("numel")(lambda x, *, call: call.constant(x.size, "int64"))


@entry("assign_value assign_value_")
def _assign_value(
    _: Tensor | None = None, *, call: Call, shape: list[int], dtype: str, values: Any
) -> Tensor:
    return _constant(call, np.reshape(values, shape), dtype)


@entry("arange")
def _arange(start: Float, end: Float, step: Float, *, call: Call, dtype: str) -> Tensor:
    """Paddle converts the three numbers to the dtype first, and counts the elements in it."""
    wide = compute_dtype(dtype_named(dtype))
    numbers = [
        rounded(x, wide)[()] if is_inexact(wide) else math.trunc(x) for x in (start, end, step)
    ]
    return range_of(call.tracer, numbers, dtype_named(dtype))


@entry("linspace")
def _linspace(start: Float, stop: Float, count: Int, *, call: Call, dtype: str) -> Tensor:
    """As in Paddle, each half is counted from its own end, which decides how an integer is cut."""
    k, step = positions(count), (stop - start) / max(count - 1, 1)
    values = np.where(k < max(count // 2, 1), start + step * k, stop - step * k[::-1])
    return _constant(call, values, dtype)


@entry("eye")
def _eye(rows: Int, columns: Int, *, call: Call, dtype: str) -> Tensor:
    columns = rows if columns == -1 else columns
    require_table(rows, columns)
    return _constant(call, np.eye(rows, columns, dtype=bool), dtype)
