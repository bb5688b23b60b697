"""mul and its gradient by BLAS, with vectorised conversions around it for 16-bit input.

The conversions stay on the calling thread, and so leave the cores to BLAS's own.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from placeops.registry import Array, Context, DType, require_host_memory

from .jit import In, Out, WideIn, WideOut
from .loops import over_vectors
from .pool import Tasks
from .simd import load, store

_COPIED_BELOW = 2**15
"""A small transposed operand is copied, since BLAS may sum it in another order."""
_SIXTEEN_BIT = ("float16", "bfloat16")


@over_vectors
def _convert(at: int, count: int, _: None, source: Any, target: Any) -> None:
    store(target, at, count, load(source, at, count))


@Tasks.for_dtypes(*_SIXTEEN_BIT)
def _widen(task: int, tasks: int, source: In, target: WideOut) -> None:
    _convert(0, source.size, None, source, target)


@Tasks.for_dtypes(*_SIXTEEN_BIT)
def _narrow(task: int, tasks: int, source: WideIn, target: Out) -> None:
    _convert(0, source.size, None, source, target)


def _operand(tensor: Array, split: int) -> Array:
    """A matrix that BLAS can read, by rows or by columns, in at least float32."""
    if not tensor.flags.forc:
        require_host_memory(tensor.nbytes)
    matrix = tensor.reshape(math.prod(tensor.shape[:split]), math.prod(tensor.shape[split:]))
    by_columns = matrix.size >= _COPIED_BELOW and matrix.flags.f_contiguous
    stored = matrix.T if by_columns else np.ascontiguousarray(matrix)
    if stored.itemsize == 2:
        require_host_memory(2 * stored.nbytes)
        narrow, stored = stored, np.empty(stored.shape, np.float32)
        _widen.bind(narrow.dtype, 1)(narrow, stored)
    return stored.T if by_columns else stored


def _product(a: Array, b: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    if dtype != a.dtype:
        require_host_memory(math.prod(shape) * (a.itemsize + dtype.itemsize))
    with np.errstate(all="ignore"):
        product = np.matmul(a, b, order="C")
    if product.dtype == dtype:
        return product.reshape(shape)
    out = np.empty(shape, dtype)
    _narrow.bind(dtype, 1)(product, out)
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
