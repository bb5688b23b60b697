"""mul and its gradient, on operands that may be transposed. float64 and vectors go to BLAS."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.opdefs.common.rows import matrix_shape
from placeops.registry import Array, Context, DType, TensorMeta, is_half, require_host_memory

from ...threads import thread_count
from ..primitives.strided import copy_view
from ..runtime.memory import FLOAT32, aligned
from .gemm.matrices import stage_product
from .gemm.widening import narrow_into, to_float32

_COPIED_BELOW = 2**15
"""A small transposed operand is copied, since BLAS may sum it in another order."""
_THINNEST = 8
_BAND_ROWS = 384
"""A transposed left operand is copied this many rows at a time."""


def _operand(tensor: Array, split: int) -> Array:
    """A matrix, stored by rows or by columns, in at least float32."""
    if not tensor.flags.forc:
        require_host_memory(tensor.nbytes)
    matrix = tensor.reshape(matrix_shape(tensor, split))
    by_columns = matrix.size >= _COPIED_BELOW and matrix.flags.f_contiguous
    stored = matrix.T if by_columns else np.ascontiguousarray(matrix)
    if is_half(stored.dtype):
        require_host_memory(2 * stored.nbytes)
        stored = to_float32(stored)
    return stored.T if by_columns else stored


@functools.lru_cache(256)
def _staged(rows: int, depth: int, columns: int, transpose_y: bool, _threads: int) -> Any:
    y = (columns, depth) if transpose_y else (depth, columns)
    return stage_product((rows, depth), y, (rows, columns), transpose_y=transpose_y)


@functools.lru_cache(256)
def _band(rows: int, depth: int, stride: int, _threads: int) -> Callable[[Array], Array]:
    return copy_view(TensorMeta((rows, depth), FLOAT32), (1, stride)).run


def _multiply(a: Array, b: Array) -> Array:
    (height, depth), columns, threads = a.shape, b.shape[1], thread_count()
    if a.dtype != FLOAT32 or min(height, depth, columns) < _THINNEST:
        with np.errstate(all="ignore"):
            return np.matmul(a, b, order="C")
    out, transpose_y = aligned((height, columns), FLOAT32), not b.flags.c_contiguous
    step = height if a.flags.c_contiguous else _BAND_ROWS
    for top in range(0, height, step):
        rows = min(height - top, step)
        x = a if a.flags.c_contiguous else _band(rows, depth, height, threads)(a.T.ravel()[top:])
        product = _staged(rows, depth, columns, transpose_y, threads)
        product(x, b.T if transpose_y else b, None, None, out[top:])
    return out


def _product(a: Array, b: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    if dtype == a.dtype:
        return _multiply(a, b).reshape(shape)
    require_host_memory(len(a) * b.shape[1] * (a.itemsize + dtype.itemsize))
    narrow_into(_multiply(a, b), out := np.empty(shape, dtype))
    return out


def mul(ctx: Context, x: Array, y: Array, *, x_num_col_dims: int, y_num_col_dims: int) -> Array:
    return _product(
        _operand(x, x_num_col_dims), _operand(y, y_num_col_dims), ctx.outputs.shape, x.dtype
    )


def mul_grad(
    ctx: Context, x: Array, y: Array, out_grad: Array, *, x_num_col_dims: int, y_num_col_dims: int
) -> Any:
    out_grad, (x_grad, y_grad) = _operand(out_grad, x_num_col_dims), ctx.outputs
    return (
        x_grad and _product(out_grad, _operand(y, y_num_col_dims).T, x.shape, x.dtype),
        y_grad and _product(_operand(x, x_num_col_dims).T, out_grad, y.shape, y.dtype),
    )
