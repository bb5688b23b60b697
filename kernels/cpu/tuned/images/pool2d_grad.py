"""pool2d's gradient in float32, on [images, height, width, channels] as in `pool2d`.

Each window adds to its pixels, so an image is never cut between tasks.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from placeops.opdefs.images.pool2d import PoolAxis, pool_axes
from placeops.registry import Array, Context, Staged, StagedCall, TensorMeta

from ...threads import task_count
from ..runtime.jit import In, Out, inlined
from ..runtime.memory import with_output
from ..runtime.pointers import Table
from ..runtime.thread_pool import Tasks
from ..vector.loops import over_vectors, split_range
from ..vector.simd import LANES, advance, load, store, where, zeros


@over_vectors
def _add_share(at: int, count: int, _: None, source: Any, weight: float, target: Out) -> None:
    store(target, at, count, load(target, at, count) + load(source, at, count) * weight)


@over_vectors
def _add_to_peaks(
    at: int, count: int, _: None, x: In, grad: In, window: Any, found: Out, out: Out
) -> None:
    """A lane is a channel, and finds the offset of its first NaN, or else of its first maximum."""
    height, width, pitch, channels = window
    peaks, rows, columns = load(x, at, count), zeros(x), zeros(x)
    for i in range(height):
        for j in range(width):
            values = load(x, i * pitch + j * channels + at, count)
            wins = where(abs(values) > -1, where(values > peaks, zeros(x) + 1, 0), 1)
            is_new = where(abs(peaks) > -1, wins, 0) > 0
            peaks = where(is_new, values, peaks)
            rows, columns = where(is_new, zeros(x) + i, rows), where(is_new, zeros(x) + j, columns)
    store(found, 0, LANES, rows)
    store(found, LANES, LANES, columns)
    for lane in range(count):
        pixel = np.int64(found[lane]) * pitch + np.int64(found[LANES + lane]) * channels
        out[np.uint64(pixel + at + lane)] += grad[np.uint64(at + lane)]


@inlined
def _first_peak(x: In, height: int, width: int, pitch: int) -> int:
    peak, offset = x[0], 0
    for i in range(height):
        for at in range(i * pitch, i * pitch + width):
            value = x[np.uint64(at)]
            is_new = (not value <= peak) & (peak == peak)
            peak, offset = (value, at) if is_new else (peak, offset)
    return offset


@Tasks.for_dtypes("float32")
def _pool_backward(
    task: int,
    tasks: int,
    size: int,
    pitch: int,
    channels: int,
    is_max: bool,
    rows: Table,
    columns: Table,
    x: In,
    grad: In,
    out: Out,
) -> None:
    first, last = split_range(out.size // size, task, tasks)
    found = np.empty(2 * LANES, np.float32)
    at = first * (rows.size // 3) * (columns.size // 3) * channels
    for image in range(first, last):
        out[image * size : (image + 1) * size] = 0
        for r in range(0, rows.size, 3):
            top, height, down = rows[r], rows[r + 1], rows[r + 2]
            for c in range(0, columns.size, 3):
                left, width = columns[np.uint64(c)], columns[np.uint64(c + 1)]
                corner, own = image * size + top * pitch + left * channels, advance(grad, at)
                source, target = advance(x, corner), advance(out, corner)
                at += channels
                if height == 0 or width == 0:  # all of it is padding
                    continue
                if is_max and channels == 1:
                    target[np.uint64(_first_peak(source, height, width, pitch))] += own[0]
                elif is_max:
                    window = height, width, pitch, channels
                    _add_to_peaks(0, channels, None, source, own, window, found, target)
                else:
                    weight = 1 / (down * columns[np.uint64(c + 2)])
                    for line in range(0, height * pitch, pitch):
                        if channels == 1:
                            _add_share(0, width, None, own[0], weight, advance(target, line))
                            continue
                        for pixel in range(line, line + width * channels, channels):
                            _add_share(0, channels, None, own, weight, advance(target, pixel))


def _window_table(along: PoolAxis) -> Array:
    """A row for each window: its start, its taps and its divisor."""
    start, stop, divisor = along.bounds()
    return np.stack([start, stop - start, divisor], 1)


@Staged
def pool2d_grad(
    ctx: Context, x: TensorMeta, out_grad: TensorMeta, *, pooling_type: str, **attrs: Any
) -> StagedCall:
    height, width = pool_axes(x.shape, **attrs)
    channels = math.prod(x.shape[width.axis + 1 :])
    pitch = width.size * channels
    tasks = min(task_count(16 * x.size), x.size // (height.size * pitch))
    settings = height.size * pitch, pitch, channels, pooling_type == "max"
    tables = map(_window_table, (height, width))
    launch = _pool_backward.bind(x.dtype, tasks, *settings, *tables)
    return with_output(ctx.outputs, launch, is_recordable=True)
