"""Slices, gathers and assignments to slices."""

import math
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import require

from .entries import Int, Ints, along, axis_of, entry, op, positions, tracer_of
from .movement import squeeze


def _slices(
    x: Tensor, axes: list[int], starts: list[int], ends: list[int], steps: list[int]
) -> tuple[slice, ...]:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        index[axis_of(axis, x.ndim)] = slice(*bounds)
    return tuple(index)


@entry("strided_slice")
def _strided_slice(x: Tensor, starts: Ints, ends: Ints, steps: Ints, *, axes: list[int]) -> Tensor:
    return x[_slices(x, axes, starts, ends, steps)]


@entry("slice", infer_flags=None)  # which bounds were known when the program was saved
def _slice(
    x: Tensor, starts: Ints, ends: Ints, *, axes: list[int], decrease_axis: list[int]
) -> Tensor:
    # x[i] is saved as i:i + 1, which for i = -1 ends at 0.
    ends = [
        x.shape[axis] if (start, end) == (-1, 0) and axis in decrease_axis else end
        for axis, start, end in zip(axes, starts, ends, strict=True)
    ]
    part = x[_slices(x, axes, starts, ends, [1] * len(axes))]
    require(all(part.shape[k] == 1 for k in decrease_axis), f"an index is outside {x.shape}.")
    return squeeze(part, decrease_axis) if decrease_axis else part


def _from_zero(index: Tensor, size: int) -> Tensor:
    return (index + size).where(index < 0, index)


def flat_index(indices: list[Tensor], sizes: tuple[int, ...]) -> Tensor:
    """Row-major. It is -1, which gather and scatter_add refuse, where any index is out of range."""
    flat = indices[0].astype("int64")
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = (flat * size + index.astype("int64")).where((index >= 0) & (index < size), -1)
    return flat


@entry("gather")
def _gather(x: Tensor, index: Tensor, axis: Int) -> Tensor:
    index = squeeze(index, [1]) if index.ndim == 2 else index
    return x.take(_from_zero(index, x.shape[axis]), axis)


entry("index_select")(lambda x, index, *, axis: x.take(_from_zero(index, x.shape[axis]), axis))


@entry("take_along_axis")
def _take_along_axis(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    axis = axis_of(axis, x.ndim)
    x = x[tuple(slice(None if k == axis else size) for k, size in enumerate(index.shape))]
    return op("take_along_axis", x, _from_zero(index, x.shape[axis]), axis=axis)


@entry("gather_nd")
def _gather_nd(x: Tensor, index: Tensor) -> Tensor:
    sizes, rest = x.shape[: index.shape[-1]], x.shape[index.shape[-1] :]
    require(0 < index.shape[-1] <= x.ndim, f"an index of {index.shape} does not fit {x.shape}.")
    flat = flat_index([_from_zero(index[..., k], size) for k, size in enumerate(sizes)], sizes)
    return x.reshape(math.prod(sizes), *rest).take(flat, 0)


@entry("embedding", sparse=None)  # which is for the gradient
def _embedding(x: Tensor, weight: Tensor, *, padding_idx: int) -> Tensor:
    rows = op("embedding", x, weight)
    return rows if padding_idx == -1 else rows.where((x != padding_idx)[..., None], 0)


@entry("one_hot")
def _one_hot(x: Tensor, depth: Int) -> Tensor:
    classes = tracer_of(x).lift(positions(depth))
    return (classes.take(x, 0)[..., None] == classes).astype("float32")  # take checks the range


@entry("set_value_with_tensor set_value_with_tensor_")
def _set_value_with_tensor(
    x: Tensor,
    value: Tensor,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    axes: list[int],
    decrease_axes: list[int],
    none_axes: list[int],
) -> Tensor:
    index = _slices(x, axes, starts, ends, steps)
    region = x[index].shape
    if not math.prod(region):
        return x
    # The shape of x[index], where an integer drops an axis and None adds one.
    kept: tuple[int, ...] = ()
    for axis, size in enumerate(region):
        kept += (1,) * none_axes.count(axis) + (size,) * (axis not in decrease_axes)
    kept += (1,) * sum(axis >= x.ndim for axis in none_axes)
    value = value.reshape(value.shape[max(value.ndim - len(kept), 0) :])
    value, inside = value.astype(x.dtype).broadcast_to(kept).reshape(region), x.full(1, ()) == 1
    # Spread the value over x's whole shape, an axis at a time, and choose it inside the region.
    for axis in {axis_of(each, x.ndim) for each in axes}:
        source = np.full_like(positions(x.shape[axis]), -1)
        source[index[axis]] = positions(region[axis])
        value = value.take(source.clip(0), axis)
        inside &= along(source >= 0, axis, x.ndim)
    return value.where(inside, x)


@entry("set_value set_value_")
def _set_value(
    x: Tensor,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    axes: list[int],
    decrease_axes: list[int],
    none_axes: list[int],
    shape: list[int],
    values: Any,
) -> Tensor:
    value = x.constant(np.reshape(values, shape).astype(x.dtype))
    return _set_value_with_tensor(
        x, value, starts, ends, steps, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes
    )
