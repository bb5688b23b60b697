"""Pools of any rank. Maxima and means are separable, so what pool2d cannot do goes axis by axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.opdefs.common.windows import Pads, Window, unfold
from placeops.opdefs.composed.scatter import scatter_rows
from placeops.program import Tensor
from placeops.registry import is_inexact, is_symbolic, require

from .common import constant, iota, on_axis, op, positions, require_table, tracer_of
from .formulas import in_compute_dtype, root_of_powers
from .indexing import flat_index
from .windows import Windows, as_2d, attrs_2d, patches, require_fit, taps_of

Taps = NDArray[np.int64]
"""The [kernel, out] positions that windows read along one axis, with its size for the padding."""


def ceiled(window: Window, *, may_start_in_padding: bool = False) -> Window:
    """Pad further, so that the last window may overhang as with ceil_mode."""
    after = window.after + window.stride - 1
    if not may_start_in_padding:
        after = min(after, max(window.span, window.after) - 1)
    return window._replace(after=after)


def overhanging(window: Window) -> Window:
    """Paddle and onnxruntime divide toward 0, so one window may overhang by under a stride."""
    return (
        window._replace(after=window.after - window.slack)
        if 0 > window.slack > -window.stride
        else window
    )


def _trimmed(window: Window) -> Window:
    """Drop the padding that no window reads. How much that is depends on size % stride."""
    require_fit([window])
    if is_symbolic(window.size):
        return window
    return window._replace(after=max(window.after - window.slack % window.stride, 0))


def _fits_pool2d(window: Window, counted: tuple[int, int] = (0, 0)) -> bool:
    """pool2d counts no padding, or as much at the end as there is at the start."""
    is_even = min(window.before, window.after) == min(counted[1], window.after)
    has_input = max(window.before, window.after) < window.kernel
    return window.dilation == 1 and has_input and (is_even or not any(counted))


def _pool2d(x: Tensor, windows: Windows, **attrs: Any) -> Tensor:
    kernel = [1, *(each.kernel for each in windows)][-2:]
    y = op("pool2d", as_2d(x), kernel_size=kernel, **attrs_2d(windows), **attrs)
    return y[:, :, 0] if x.ndim == 3 else y


def _pool_axis(x: Tensor, axis: int, window: Window, **attrs: Any) -> Tensor:
    outer, inner = x.shape[:axis], x.shape[axis + 1 :]
    images = x.reshape(math.prod(outer), 1, window.size, math.prod(inner))
    y = _pool2d(images, [window, Window(images.shape[3], 1, 1, 1, 0, 0)], **attrs)
    return y.reshape(*outer, y.shape[2], *inner)


def max_pool(x: Tensor, windows: Windows) -> Tensor:
    if not is_inexact(x.dtype):
        require(x.dtype.itemsize < 4, f"it takes floats and small integers, not {x.dtype}.")
        return max_pool(x.astype("float32"), windows).astype(x.dtype)
    windows = list(map(_trimmed, windows))
    if len(windows) <= 2 and all(map(_fits_pool2d, windows)):
        return _pool2d(x, windows, pooling_type="max")
    # The last axis first, so that a tie's gradient goes to the first element in row-major order.
    for axis, window in reversed(list(enumerate(windows, 2))):
        if _fits_pool2d(window):
            x = _pool_axis(x, axis, window, pooling_type="max")
        else:
            x = unfold(x, axis, taps_of(window), -math.inf).max(axis)
    return x


def average_pool(x: Tensor, windows: Windows, counted: Pads | None) -> Tensor:
    """`counted` is the padding of each axis that the divisor includes."""
    windows, counted = list(map(_trimmed, windows)), counted or [(0, 0)] * len(windows)
    if len(windows) <= 2 and all(map(_fits_pool2d, windows, counted)):
        return _pool2d(x, windows, pooling_type="avg", exclusive=not any(map(any, counted)))
    return _average_by_axis(x, windows, counted)


@in_compute_dtype
def _average_by_axis(x: Tensor, windows: Windows, counted: Pads) -> Tensor:
    for axis, (window, (before, after)) in enumerate(zip(windows, counted, strict=True), 2):
        if _fits_pool2d(window, (before, after)):
            x = _pool_axis(x, axis, window, pooling_type="avg", exclusive=not (before or after))
            continue
        size = before + window.size + after
        wider = window._replace(
            size=size, before=window.before - before, after=window.after - after
        )
        counts = np.maximum((taps_of(wider) < size).sum(0), 1)
        divisors = on_axis(constant(tracer_of(x), counts, x.dtype), axis, x.ndim)
        x = unfold(x, axis, taps_of(window), 0).sum(axis) / divisors
    return x


@in_compute_dtype
def adaptive_pool(x: Tensor, sizes: Sequence[int], pooling_type: str) -> Tensor:
    for axis, size in reversed(list(enumerate(sizes, 2))):
        outer, inner = x.shape[:axis], x.shape[axis + 1 :]
        images = x.reshape(math.prod(outer), 1, x.shape[axis], math.prod(inner))
        attrs = {"kernel_size": [size, images.shape[3]], "pooling_type": pooling_type}
        x = op("pool2d", images, adaptive=True, **attrs).reshape(*outer, size, *inner)
    return x


@in_compute_dtype
def lp_pool(x: Tensor, windows: Windows, order: float) -> Tensor:
    """Each window has a scale of its own, so they are gathered. The padding's power is 0."""
    return root_of_powers(patches(x, windows, 0 if order > 0 else math.inf), order, [2], False)


def taps_between(starts: NDArray[Any], ends: NDArray[Any], size: int) -> Taps:
    """Those of windows [start, end), which may differ in length."""
    require_table(most := max(int((ends - starts).max(initial=0)), 1), len(starts))
    taps = starts + positions(most)[:, None]
    return np.where((taps >= 0) & (taps < np.minimum(ends, size)), taps, size)


def adaptive_taps(size: int, count: int) -> Taps:
    edges = positions(count + 1) * size
    return taps_between(edges[:-1] // count, -(-edges[1:] // count), size)


def max_with_index(
    x: Tensor, tables: Sequence[Taps], steps: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and the sum of its position times the step of each axis.

    The last axis is reduced first, so that a tie goes to the first element in row-major order.
    """
    tracer, index = tracer_of(x), None
    for axis, (taps, step) in reversed(list(enumerate(zip(tables, steps, strict=True), 2))):
        first = taps.min(0)
        require((first < x.shape[axis]).all(), "a window holds only padding.")
        taps = np.where(taps < x.shape[axis], taps, first).T  # padding would tie with -inf
        values = x.take(taps, axis)
        best = values.astype("float32") if x.dtype.itemsize == 1 else values
        slots = best.argmax(axis + 1) + on_axis(positions(len(taps)) * taps.shape[1], axis, x.ndim)
        chosen = constant(tracer, taps.ravel()).take(slots, 0)
        inner = 0 if index is None else op("take_along_axis", index, chosen, axis=axis)
        x, index = best.max(axis + 1).astype(x.dtype), chosen * step + inner
    assert index is not None
    return x, index


def plane_offsets(x: Tensor, area: int) -> Tensor:
    """Where each channel of each sample starts, in flat images of this area."""
    planes = iota(tracer_of(x), math.prod(x.shape[:2]))
    return planes.reshape(*x.shape[:2], *[1] * (x.ndim - 2)) * area


def unpool(x: Tensor, index: Tensor, sizes: Sequence[int]) -> Tensor:
    """Put each value at its index in its own plane. Of two in one place, the last stays."""
    planes, area = math.prod(x.shape[:2]), math.prod(sizes)
    plane = constant(tracer_of(x), positions(planes)[:, None])
    flat = flat_index(plane, [index.reshape(planes, math.prod(x.shape[2:]))], [area])
    out = scatter_rows(x.full(0, (planes * area,)), flat.reshape(x.size), x.reshape(x.size))
    return out.reshape(*x.shape[:2], *sizes)
