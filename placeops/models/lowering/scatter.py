"""Scatters by several coordinates, and sorts. `reduce` is as in the op put_along_axis."""

import math
from collections.abc import Sequence
from typing import Any

from placeops.opdefs.composed.scatter import put_along_axis, scatter_rows
from placeops.program import Tensor
from placeops.registry import InvalidArgumentError, always_equal, require

from .common import axis_of, constant, iota, op_outputs, tracer_of
from .indexing import flat_index, wrap_negative
from .selection import nonzero


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduce: str, include_self: bool = True
) -> Tensor:
    """The updates may be larger than the indices. A scalar counts as a vector of one element."""
    if x.ndim == indices.ndim == 0:
        return scatter_elements(x[None], indices[None], updates, axis, reduce, include_self)[0]
    axis = axis_of(axis, x.ndim)
    if updates.ndim == indices.ndim:
        updates = updates[tuple(map(slice, indices.shape))]
    indices = wrap_negative(indices, x.shape[axis])
    return put_along_axis(x, indices, updates, axis=axis, reduce=reduce, include_self=include_self)


def index_put(
    x: Tensor, indices: Sequence[Tensor], updates: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """As NumPy's x[indices] = updates, with a tensor of integers for each of the first axes."""
    require(len(indices) <= x.ndim, f"{len(indices)} indices are too many for rank {x.ndim}.")
    sizes, row = x.shape[: len(indices)], x.shape[len(indices) :]
    wrapped = list(map(wrap_negative, indices, sizes))
    targets = flat_index(constant(tracer_of(x), 0, "int64"), wrapped, sizes)
    # With no index, each of the updates is for all of x.
    shape = targets.shape if indices else updates.shape[: updates.ndim - x.ndim]
    count = math.prod(shape)
    updates = updates.broadcast_to((*shape, *row)).reshape(count, *row)
    rows, targets = x.reshape(math.prod(sizes), *row), targets.broadcast_to(shape).reshape(count)
    return scatter_rows(rows, targets, updates, reduce, include_self).reshape(x.shape)


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduce: str) -> Tensor:
    """The last axis of `indices` has the coordinates."""
    if not indices.ndim or updates.shape != (*indices.shape[:-1], *x.shape[indices.shape[-1] :]):
        raise InvalidArgumentError(
            f"updates {updates.shape} do not fit indices {indices.shape} into {x.shape}."
        )
    return index_put(x, [indices[..., k] for k in range(indices.shape[-1])], updates, reduce)


def masked_put(x: Tensor, indices: Sequence[Tensor], value: Tensor, accumulate: bool) -> Tensor:
    """As `index_put`, where a mask stands for the coordinates of its true elements."""
    coordinates = list[Tensor]()
    for index in indices:
        if index.dtype != bool:
            coordinates.append(index)
            continue
        rest = x.shape[len(coordinates) :]
        if index.shape != rest[: index.ndim]:
            raise InvalidArgumentError(f"a mask {index.shape} cannot index axes of sizes {rest}.")
        row = rest[index.ndim :]
        if len(indices) == 1 and (value.ndim <= len(row) or always_equal(value.size, 1)):
            # One value for all needs no count from the device.
            value = value.reshape(value.shape if value.ndim <= len(row) else ()).broadcast_to(row)
            return (x + value if accumulate else value).where(index[(..., *[None] * len(row))], x)
        coordinates.extend(nonzero(index, 0))
    return index_put(x, coordinates, value, "add" if accumulate else "assign")


def updated_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None, axis: int, is_circular: bool
) -> Tensor:
    """Write each sample's update along an axis, from that sample's start."""
    axis, tracer = axis_of(axis, cache.ndim), tracer_of(cache)
    require(axis > 0, "the axis must not be that of the batch.")
    at = iota(tracer, update.shape[axis])
    if starts is not None:
        require(starts.shape == cache.shape[:1], "there must be one start for each sample.")
        at = starts.reshape(starts.shape[0], *[1] * axis) + at
    at = at % cache.shape[axis] if is_circular else at.where(at >= 0, cache.shape[axis])
    outer = [iota(tracer, cache.shape[k])[(..., *[None] * (axis - k))] for k in range(axis)]
    return index_put(cache, [*outer, at], update, "assign")


def ordered(name: str, x: Tensor, axis: int, **attrs: Any) -> tuple[Tensor, Tensor]:
    """Call topk or argsort, also on a scalar, and on integers that have no arithmetic."""
    wide = x.astype("int32") if x.dtype.kind in "biu" and x.dtype.itemsize < 4 else x
    out, indices = op_outputs(name, wide if x.ndim else wide[None], axis=axis, **attrs)
    shape = out.shape if x.ndim else ()
    return out.astype(x.dtype).reshape(shape), indices.reshape(shape)
