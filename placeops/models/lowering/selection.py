"""Results whose size depends on values. Each count is read from the device, as a new symbol."""

from collections.abc import Sequence

from placeops.program import Tensor

from .common import host_number, iota, op, tracer_of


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
