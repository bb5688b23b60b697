"""Slices, gathers and assignments to slices."""

import math
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import require

from ..lowering.common import (
    axis_of,
    constant,
    on_axis,
    op,
    positions,
    tracer_of,
)
from ..lowering.indexing import gather, gather_nd, slices, take_along_axis
from ..lowering.table import Int, Ints
from .entries import entry
from .movement import squeeze


@entry("strided_slice")
def _strided_slice(x: Tensor, starts: Ints, ends: Ints, steps: Ints, *, axes: list[int]) -> Tensor:
    return x[slices(x, axes, starts, ends, steps)]


@entry("slice", infer_flags=None)  # infer_flags says which bounds were known when saving
def _slice(
    x: Tensor, starts: Ints, ends: Ints, *, axes: list[int], decrease_axis: list[int]
) -> Tensor:
    # x[i] is saved as i:i + 1, which for i = -1 ends at 0.
    ends = [
        x.shape[axis] if (start, end) == (-1, 0) and axis in decrease_axis else end
        for axis, start, end in zip(axes, starts, ends, strict=True)
    ]
    part = x[slices(x, axes, starts, ends, [1] * len(axes))]
    require(all(part.shape[k] == 1 for k in decrease_axis), f"an index is outside {x.shape}.")
    return squeeze(part, decrease_axis) if decrease_axis else part


@entry("gather")
def _gather(x: Tensor, index: Tensor, axis: Int) -> Tensor:
    return gather(x, squeeze(index, [1]) if index.ndim == 2 else index, axis)


entry("index_select")(lambda x, index, *, axis: gather(x, index, axis))
entry("take_along_axis")(lambda x, index, *, axis: take_along_axis(x, index, axis))
entry("index_sample")(lambda x, index: take_along_axis(x, index, 1))
entry("gather_nd")(lambda x, index: gather_nd(x, index))


@entry("embedding", sparse=None)  # sparse is only for the gradient
def _embedding(x: Tensor, weight: Tensor, *, padding_idx: int) -> Tensor:
    rows = op("embedding", x, weight)
    return rows if padding_idx == -1 else rows.where((x != padding_idx)[..., None], 0)


@entry("one_hot")
def _one_hot(x: Tensor, depth: Int) -> Tensor:
    classes = constant(tracer_of(x), positions(depth))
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
    index = slices(x, axes, starts, ends, steps)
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
        inside &= on_axis(source >= 0, axis, x.ndim)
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
    value = constant(tracer_of(x), np.reshape(values, shape), x.dtype)
    return _set_value_with_tensor(
        x, value, starts, ends, steps, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes
    )
