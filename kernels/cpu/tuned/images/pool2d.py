"""pool2d on x as [images, height, width, channels]. In NCHW, each plane is an image of one channel.

Pooling is separable. For each row of the output, the windows' rows are first pooled into one row
of scratch, and that is then pooled across. Sums are in float64, so no window is too large.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from placeops.kernels.common import all_zeros
from placeops.opdefs.images.pool2d import PoolAxis, pool_axes
from placeops.registry import Context, Staged, StagedCall, TensorMeta

from ...threads import task_count
from ..runtime.jit import In, Out, WideOut, inlined
from ..runtime.memory import with_output
from ..runtime.pointers import Table, divide
from ..runtime.thread_pool import Tasks
from ..vector.loops import over_vectors, split_range
from ..vector.simd import (
    LANES,
    Vector,
    advance,
    horizontal_max,
    horizontal_sum,
    load,
    mask_tail,
    maximum,
    narrow,
    rounded,
    store,
    where,
    widen,
    write,
    zeros,
)

_COST = 3
"""An element takes about as long as streaming this many times its bytes."""
_DENSE_KERNEL, _DENSE_STRIDE = 32, 4
"""Up to these, one channel is pooled at every position in vectors, and the windows picked out."""


@inlined
def _pooled(x: In, at: int, count: int, step: int, taps: int, weight: float) -> Vector:
    """The sum of `taps` vectors, `step` apart, times `weight`; their maximum if `weight` is 0."""
    if weight:
        sums = widen(zeros(x))
        for tap in range(taps):
            sums += widen(load(x, at + tap * step, count))
        return narrow(sums * weight, zeros(x))
    # `maximum` passes over a NaN. A sum of magnitudes is NaN only where there was one.
    peaks, magnitudes = zeros(x) - math.inf, zeros(x)
    for tap in range(taps):
        values = load(x, at + tap * step, count)
        peaks, magnitudes = maximum(peaks, values), magnitudes + abs(values)
    return where(magnitudes > -1, peaks, magnitudes)


@over_vectors
def _pool(at: int, count: int, _: None, x: In, out: Out, step: int, taps: int, w: float) -> None:
    store(out, at, count, _pooled(x, at, count, step, taps, w))


@inlined
def _window(along: Table, out_index: int) -> tuple[int, int, int]:
    """Its start, its taps and its divisor, as by `PoolAxis.bounds`. `along` has those fields."""
    size, out_size, kernel, stride, before = along[1], along[2], along[3], along[4], along[5]
    if along[6]:
        start = divide(out_index * size, out_size)[0]
        stop = divide((out_index + 1) * size + out_size - 1, out_size)[0]
    else:
        start = out_index * stride - before
        stop = min(start + kernel, size + before)
    first, last = min(max(start, 0), size), min(max(stop, 0), size)
    return first, last - first, max(last - first if along[7] else stop - start, 1)


@inlined
def _subsample(
    dense: WideOut, out: Out, columns: Table, stride: int, taps: int, is_max: bool
) -> None:
    """Take the windows' own positions. Only those at the ends divide by other than `taps`."""
    size, out_size, before = columns[1], columns[2], columns[5]
    for out_index in range(out_size):
        value = dense[np.uintp(out_index * stride)]
        if not (is_max or before <= out_index * stride <= before + size - taps):
            value = rounded(value * (taps / _window(columns, out_index)[2]), dense)
        write(out, out_index, value)


@Tasks
def _images(
    task: int,
    tasks: int,
    channels: int,
    is_max: bool,
    rows: Table,
    columns: Table,
    kernel: int,
    stride: int,
    before: int,
    x: In,
    out: Out,
) -> None:
    """`rows` and `columns` are PoolAxis fields.

    The last three settings are the width's, or zeros if it is not to be pooled densely.
    """
    height, length, out_height, out_width = rows[1], columns[1] * channels, rows[2], columns[2]
    span = -(-out_width * stride // LANES) * LANES
    padded = np.full(before + max(length, span + kernel), rounded(-math.inf if is_max else 0, x))
    row, dense = advance(padded, before), np.full(span, rounded(0, x))
    first, last = split_range(out.size // (out_width * channels), task, tasks)
    image, y = divmod(first, out_height)
    for number in range(first, last):
        top, taps, divisor = _window(rows, y)
        weight = 0.0 if is_max else 1 / divisor
        _pool(
            0, length, None, advance(x, (image * height + top) * length), row, length, taps, weight
        )
        target = advance(out, number * out_width * channels)
        if stride:
            for at in range(0, span, LANES):
                means = _pooled(padded, at, LANES, 1, kernel, 0.0 if is_max else 1 / kernel)
                store(dense, at, LANES, means)
            _subsample(dense, target, columns, stride, kernel, is_max)
        else:
            for out_index in range(out_width):
                left, taps, divisor = _window(columns, out_index)
                weight = 0.0 if is_max else 1 / divisor
                pixels = advance(row, left * channels), advance(target, out_index * channels)
                _pool(0, channels, None, *pixels, channels, taps, weight)
        image, y = (image, y + 1) if y + 1 < out_height else (image + 1, 0)


@over_vectors
def _add(at: int, count: int, sums: Vector, x: In) -> Vector:
    return sums + widen(load(x, at, count))


@over_vectors
def _raise_peaks(at: int, count: int, state: Any, x: In) -> Any:
    values, is_inside = load(x, at, count), mask_tail(zeros(x) + 1, count) > 0
    return maximum(state[0], where(is_inside, values, -math.inf)), state[1] + abs(values)


@Tasks
def _planes(task: int, tasks: int, size: int, is_max: bool, x: In, out: Out) -> None:
    """Each window is a whole plane."""
    first, last = split_range(out.size, task, tasks)
    for plane in range(first, last):
        start, stop = plane * size, (plane + 1) * size
        if is_max:
            peaks, magnitudes = _raise_peaks(start, stop, (zeros(x) - math.inf, zeros(x)), x)
            value = math.nan if math.isnan(horizontal_sum(magnitudes)) else horizontal_max(peaks)
        else:
            value = horizontal_sum(_add(start, stop, widen(zeros(x)), x)) / size
        write(out, plane, value)


def _is_whole(along: PoolAxis) -> bool:
    """Is there one window, which takes all of the axis and divides by its size?"""
    has_all = along.kernel - along.before >= along.size and (along.exclusive or not along.before)
    return along.out_size == 1 and (along.adaptive or has_all)


def _sliding_window_params(along: PoolAxis) -> tuple[int, int, int]:
    """The kernel, the stride and the padding, if the windows slide in short steps."""
    kernel, stride, before = along.kernel, along.stride, along.before
    if along.adaptive:
        kernel = stride = 0 if along.size % along.out_size else along.size // along.out_size
    is_short = max(kernel, before) <= _DENSE_KERNEL and stride <= _DENSE_STRIDE
    return (kernel, stride, before) if is_short else (0, 0, 0)


@Staged
def pool2d(ctx: Context, x: TensorMeta, *, pooling_type: str, **attrs: Any) -> StagedCall:
    out, is_max = ctx.outputs, pooling_type == "max"
    if out.size == 0:
        return all_zeros(ctx)
    height, width = pool_axes(x.shape, **attrs)
    channels = math.prod(x.shape[width.axis + 1 :])
    tasks = task_count(_COST * max(x.size, out.size) * x.dtype.itemsize)
    if channels == 1 and _is_whole(height) and _is_whole(width):
        launch = _planes.bind(x.dtype, min(tasks, out.size), height.size * width.size, is_max)
    else:
        tasks = min(tasks, out.size // (width.out_size * channels))
        dense = _sliding_window_params(width) if channels == 1 else (0, 0, 0)
        rows, columns = np.array(height, np.int64), np.array(width, np.int64)
        launch = _images.bind(x.dtype, tasks, channels, is_max, rows, columns, *dense)
    return with_output(out, launch, is_recordable=True)
