"""Puts an input on its device with given strides and alignment."""

import math

import numpy as np

from placeops.libraries import Library
from placeops.registry import Array, Shape, is_inexact

from ..trials.strides import MISALIGNED, strides_for

LAYOUTS = ("transposed", "stepped", "padded", MISALIGNED)


def axis_order(library: Library, array: Array) -> Shape:
    """The axes from the outermost in memory to the innermost, so that channels-last is kept."""
    strides = library.strides_of(array)
    steps = [step for step, size in zip(strides, array.shape, strict=True) if size > 1]
    if 0 in steps or steps == sorted(steps, reverse=True):
        return tuple(range(array.ndim))
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(strides[axis])))


def changes_memory(layout: str, shape: Shape) -> bool:
    long_axes = sum(size > 1 for size in shape)
    return 0 not in shape and long_axes >= {MISALIGNED: 0, "stepped": 1}.get(layout, 2)


def upload(library: Library, values: Array, order: Shape = (), layout: str = "") -> Array:
    """A new array in this layout. All that a kernel would read by ignoring strides is allocated."""
    order = order or tuple(range(values.ndim))
    if not values.size or (not layout and list(order) == sorted(order)):
        return library.from_numpy(values)
    strides, span = strides_for(layout, values.shape, values.itemsize, order)
    offset = values.itemsize * (layout == MISALIGNED)
    # The gaps of an integer input hold a valid index.
    gap = math.nan if is_inexact(values.dtype) else values.max()
    base = np.full(span // values.itemsize + 1, gap, values.dtype)
    np.ndarray(values.shape, values.dtype, base, offset, strides)[...] = values
    return library.strided_view(library.from_numpy(base), values.shape, offset, strides)


def has_views(library: Library) -> bool:
    return type(library).strided_view is not Library.strided_view
