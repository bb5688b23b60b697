"""The primitives in NumPy: cpu's references, and the NPU's engine where there is no OpenCL.

This is not a composite. It sits below the back ends so that they can share it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from placeops.kernels.common import require_indices, require_room_to_widen
from placeops.opdefs.primitives.indexing import slices_of
from placeops.registry import (
    Array,
    Shape,
    TensorMeta,
    as_dtype,
    compute_dtype,
    is_inexact,
    is_integral,
    require_host_memory,
    rounded,
)

from .erf import erf


def run_primitive(name: str, out: TensorMeta, *inputs: Any, **attrs: Any) -> Array:
    """Runs a primitive. The result is a new, contiguous array, except that reshape gives a view."""
    if name == "reshape":
        return inputs[0].reshape(out.shape)
    if name == "expand":
        return np.broadcast_to(inputs[0], out.shape).copy()
    if name == "widening_matmul" and is_integral(out.dtype):  # BLAS is exact here, and fast
        require_host_memory(8 * sum(x.size for x in (*inputs, out, out)))
        sums = _matmul(*(x.astype(np.float64) for x in inputs), **attrs)
        return sums.astype(np.int64).astype(out.dtype, order="C")
    if name == "widening_matmul":
        require_host_memory(sum(x.size for x in inputs) * out.dtype.itemsize)
        name, inputs = "matmul", tuple(x.astype(out.dtype) for x in inputs)
    if name not in _COPYING:
        require_room_to_widen(*inputs, out)
        inputs = tuple(x.astype(compute_dtype(x.dtype), copy=False) for x in inputs)
    function = _COPYING.get(name) or _COMPUTING.get(name) or getattr(np, name)
    with np.errstate(all="ignore"):
        result = np.asarray(function(*inputs, **attrs))
    result = result if result.dtype == out.dtype else rounded(result, out.dtype)
    return np.asarray(result, order="C").reshape(out.shape)


def _full_like(x: Array, *, value: float, shape: Shape | None) -> Array:
    return np.full(x.shape if shape is None else shape, rounded(value, as_dtype(x.dtype)))


def _cast(x: Array, *, dtype: str) -> Array:
    target = as_dtype(dtype)
    require_room_to_widen(x)
    if not (is_integral(target) and is_inexact(x.dtype)):
        return rounded(x.astype(compute_dtype(x.dtype), copy=False), target)
    wide, limits = np.nan_to_num(x.astype(np.float64)), np.iinfo(target)
    # float64 cannot hold the largest int64, so that is chosen and not converted.
    return np.where(wide >= limits.max, limits.max, np.maximum(wide, limits.min).astype(target))


def _gather(x: Array, indices: Array, *, axis: int) -> Array:
    if indices.size:
        require_indices(indices.min(), indices.max(), x.shape[axis])
    return np.take(x, indices, axis)


def _scatter_add(x: Array, indices: Array, updates: Array, *, axis: int) -> Array:
    if indices.size:
        require_indices(indices.min(), indices.max(), x.shape[axis], "scatter_add")
    out = x.copy()
    index: Any = (*[slice(None)] * axis, indices)
    np.add.at(out, index, updates)
    return out


def _power(x: Array, y: Array) -> Array:
    if not is_integral(x.dtype):
        return np.power(x, y)
    return np.where(
        y >= 0, np.power(x, np.maximum(y, 0)), np.where(np.abs(x) == 1, x ** (y % 2), 0)
    )


def _sum(x: Array, *, axes: Shape, keep_dims: bool) -> Array:
    # Floats in 64 bits, since NumPy adds one by one along any axis but the last.
    return x.sum(
        axes, np.result_type(x, np.float64) if is_inexact(x.dtype) else None, keepdims=keep_dims
    )


def _mean(x: Array, *, axes: Shape, keep_dims: bool) -> Array:
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    mean = _sum(x, axes=axes, keep_dims=keep_dims) / count
    if np.isfinite(mean).all():
        return mean
    return np.where(np.isfinite(mean), mean, _sum(x / count, axes=axes, keep_dims=keep_dims))


def _max(x: Array, *, axes: Shape, keep_dims: bool) -> Array:
    lowest = np.iinfo(x.dtype).min if is_integral(x.dtype) else is_inexact(x.dtype) and -math.inf
    return x.max(axes, keepdims=keep_dims, initial=lowest)


def _matmul(x: Array, y: Array, *, transpose_x: bool, transpose_y: bool) -> Array:
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


def _concat(x: Sequence[Array], *, axis: int) -> Array:
    return np.concatenate(x, axis)


_COPYING: dict[str, Callable[..., Array]] = {
    "full_like": _full_like,
    "cast": _cast,
    "transpose": lambda x, perm: x.transpose(perm).copy(),
    "gather": _gather,
    "slice": lambda x, **attrs: x[(*slices_of(x.ndim, **attrs), ...)].copy(),
    "concat": _concat,
    "where": np.where,
}
_COMPUTING: dict[str, Callable[..., Array]] = {
    "div_no_nan": lambda x, y: np.where(y == 0, 0, x / y),
    "pow": _power,
    "erf": erf,
    "real": lambda x: x.real.copy(),
    "scatter_add": _scatter_add,
    "reduce_sum": _sum,
    "reduce_mean": _mean,
    "reduce_max": _max,
    "argmax": lambda x, axis, **_: x.argmax(axis),
    "matmul": _matmul,
}
