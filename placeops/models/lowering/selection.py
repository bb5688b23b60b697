"""Results whose size depends on values. Each count is read from the device, as a new symbol."""

import math
from collections.abc import Sequence

from placeops.program import Tensor
from placeops.registry import require

from .common import axis_of, host_number, iota, op, op_outputs, tracer_of

_MOST_SORTS = 64


def count_true(mask: Tensor, axis: int | None = None) -> Tensor:
    return mask.astype("int32").sum(axis)


def true_positions(mask: Tensor, count: int) -> Tensor:
    """Those of a vector. A running count says where each goes, and the false ones add 0."""
    positions = iota(tracer_of(mask), mask.size)
    if not count:
        return positions[:0]
    slots = (op("cumsum", mask.astype("int32")) - 1).maximum(0).minimum(count - 1)
    return op("scatter_add", positions.full(0, (count,)), slots, positions.where(mask, 0))


def flat_nonzero(x: Tensor) -> Tensor:
    """The row-major positions of the elements that are not 0."""
    mask = x.astype(bool).reshape(x.size)
    return true_positions(mask, host_number(count_true(mask)) if x.size else 0)


def unravel(flat: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """The coordinates of row-major positions, stacked along `axis`."""
    if not shape:
        return flat.full(0, (flat.size, 0) if axis else (0, flat.size))
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(flat % size)
        flat = flat // size
    return op("stack", [flat, *reversed(coordinates)], axis=axis)


def nonzero(x: Tensor, axis: int) -> Tensor:
    return unravel(flat_nonzero(x), x.shape, axis)


def compress(x: Tensor, mask: Tensor, axis: int | None) -> Tensor:
    """As NumPy's: the mask may be shorter than the axis, and with no axis x is flattened."""
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, axis)
    return x.take(flat_nonzero(mask), axis)


def _argsort(x: Tensor) -> Tensor:
    order: Tensor = op_outputs("argsort", x if x.dtype.itemsize > 2 else x.astype("float32"))[1]
    return order


def unique(x: Tensor, axis: int | None, is_sorted: bool) -> tuple[Tensor, ...]:
    """The distinct slices, where each first occurs, which one each slice is, and their counts."""
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, axis_of(axis, x.ndim))
    count, others = x.shape[axis], [k for k in range(x.ndim) if k != axis]
    columns = x.transpose(*others, axis).reshape(math.prod(x.shape[k] for k in others), count)
    problem = f"its slices have over {_MOST_SORTS} elements, and each takes a sort."
    require(columns.shape[0] <= _MOST_SORTS, problem)
    order = positions = iota(tracer_of(x), count)
    for column in reversed(list(columns)):  # stable sorts, from the last column to the first
        order = order.take(_argsort(column.take(order, 0)), 0)
    previous = order.take((positions - 1).maximum(0), 0)
    is_first = (columns.take(order, 1) != columns.take(previous, 1)).max(0) | (positions == 0)
    first = order.take(flat_nonzero(is_first), 0)
    inverse = op("scatter_add", order.full(0), order, op("cumsum", is_first.astype("int64")) - 1)
    if not is_sorted:
        by_position = _argsort(first)
        first, inverse = first.take(by_position, 0), _argsort(by_position).take(inverse, 0)
    counts = op("scatter_add", first.full(0), inverse, inverse.full(1))
    return x.take(first, axis), first, inverse, counts
