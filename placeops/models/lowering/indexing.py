"""Slices, gathers and scatters."""

import math
from collections.abc import Sequence

from placeops.program import Tensor
from placeops.registry import INT_DTYPES, is_symbolic, require

from .common import axis_of, constant, iota, op, tracer_of


def slices(
    x: Tensor, axes: Sequence[int], starts: Sequence[int], ends: Sequence[int], steps: Sequence[int]
) -> tuple[slice, ...]:
    """Return the index into x that has these bounds, read as Python reads them."""
    require(
        len(axes) == len(starts) == len(ends) == len(steps) and 0 not in steps,
        "starts, ends, axes and steps must have one length, and no step may be 0.",
    )
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        index[axis_of(axis, x.ndim)] = slice(*bounds)
    return tuple(index)


def wrap_negative(indices: Tensor, size: int) -> Tensor:
    """Count negative indices from the end, as both formats do. Our ops refuse them."""
    require(
        indices.dtype.name in INT_DTYPES, f"indices must be int32 or int64, got {indices.dtype}."
    )
    tracer = tracer_of(indices)
    if (known := tracer.known(indices)) is None:
        if tracer.is_never_negative(indices):
            return indices
        return (indices + size).where(indices < 0, indices)
    lowest, highest = int(known.min(initial=0)), int(known.max(initial=-1))
    require(-size <= lowest and highest < size, f"an index is out of range for an axis of {size}.")
    if lowest == 0:
        return indices
    if is_symbolic(size):
        return (indices + size).where(indices < 0, indices)
    return constant(tracer, known % size, known.dtype)


def flat_index(outer: Tensor, indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Append axes of these sizes to the row-major index `outer`.

    Where any index is out of range the result is negative, which gather and scatter_add refuse.
    """
    flat = outer
    for index, size in zip(indices, sizes, strict=True):
        flat = (flat * size + index.astype("int64")).where((index >= 0) & (index < size), -1)
    return flat


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.ndim)
    return x.take(wrap_negative(indices, x.shape[axis]), axis)


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Gather elements along an axis. On the other axes, `indices` may be smaller than x."""
    axis = axis_of(axis, x.ndim)
    require(indices.ndim == x.ndim, f"indices must have rank {x.ndim}, got {indices.shape}.")
    x = x[tuple(slice(None if k == axis else size) for k, size in enumerate(indices.shape))]
    return op("take_along_axis", x, wrap_negative(indices, x.shape[axis]), axis=axis)


def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    require(
        0 <= batch_dims < indices.ndim
        and indices.shape[:batch_dims] == x.shape[:batch_dims]
        and 0 < indices.shape[-1] <= x.ndim - batch_dims,
        f"indices {indices.shape} with batch_dims={batch_dims} cannot index {x.shape}.",
    )
    batch, end = x.shape[:batch_dims], batch_dims + indices.shape[-1]
    sizes = x.shape[batch_dims:end]
    rows = iota(tracer_of(x), math.prod(batch)).reshape(
        batch + (1,) * (indices.ndim - 1 - batch_dims)
    )
    parts = [wrap_negative(indices[..., k], size) for k, size in enumerate(sizes)]
    flat = flat_index(rows, parts, sizes)
    return x.reshape(math.prod(x.shape[:end]), *x.shape[end:]).take(flat, 0)
