"""Kernels that copy whole rows. They count in bytes, so each is compiled once for all dtypes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from placeops.kernels.common import require_indices
from placeops.registry import Array, Context, Staged, StagedCall, TensorMeta

from ..runtime.jit import inlined
from ..runtime.memory import with_output
from ..runtime.pointers import MAX_ARRAYS, Addresses, Table, copy_bytes, divide
from ..runtime.thread_pool import Tasks
from ..vector.loops import split_range
from .task_counts import stream_tasks

_BYTES = np.dtype(np.uint8)
_ROW_COST = 64
"""Starting a row takes about as long as streaming this many bytes."""
_BAND_BYTES = 2048
"""concat fills this many bytes of short rows part by part."""


def _task_count(rows: int, size: int) -> int:
    return stream_tasks(2 * size + _ROW_COST * rows)


@inlined
def _part(rows: int, width: int, task: int, tasks: int) -> tuple[int, int, int, int]:
    """A task's range of rows, and of bytes in each. A few rows are cut lengthwise."""
    if rows < 4 * tasks:
        return (0, rows, *split_range(width, task, tasks))
    return (*split_range(rows, task, tasks), 0, width)


@Tasks.for_dtypes(_BYTES.name)
def _join(task: int, tasks: int, rows: int, pitch: int, edges: Table, arrays: Addresses) -> None:
    """Part k fills the bytes from edges[k] to edges[k + 1] of each row of the last array."""
    parts = edges.size - 1
    first, last, low, high = _part(rows, edges[parts] - edges[0], task, tasks)
    band = max(_BAND_BYTES // max(pitch, 1), 1)
    for top in range(first, last, band):
        for k in range(parts):
            start, stop = max(edges[k], edges[0] + low), min(edges[k + 1], edges[0] + high)
            width, count = edges[k + 1] - edges[k], stop - start
            source, target = arrays[k] + start - edges[k], arrays[parts] + start
            for row in range(top, min(top + band, last) if count > 0 else top):
                if 8 < count <= 16:  # two words that may overlap, without memcpy's call
                    copy_bytes(target + row * pitch, source + row * width, 8)
                    end = count - 8
                    copy_bytes(target + row * pitch + end, source + row * width + end, 8)
                else:
                    copy_bytes(target + row * pitch, source + row * width, count)


@Staged
def concat(ctx: Context, x: Sequence[TensorMeta], *, axis: int) -> StagedCall:
    rows = math.prod(x[0].shape[:axis])
    itemsize = x[0].dtype.itemsize
    edges = [0, *itertools.accumulate([math.prod(each.shape[axis:]) * itemsize for each in x])]
    launches = []
    for first in range(0, len(x), MAX_ARRAYS - 1):
        own = edges[first : first + MAX_ARRAYS]
        tasks = _task_count(rows * (len(own) - 1), rows * (own[-1] - own[0]))
        settings = rows if edges[-1] else 0, edges[-1], np.array(own, np.int64)
        launches.append(
            (_join.bind(_BYTES, tasks, *settings), slice(first, first + MAX_ARRAYS - 1))
        )

    def join(parts: Sequence[Array], out: Array) -> None:
        for launch, taken in launches:
            launch((*parts[taken], out))

    return with_output(ctx.outputs, join, is_recordable=True)


@Tasks.for_dtypes(_BYTES.name)
def _take(
    task: int, tasks: int, outer: int, length: int, width: int, indices: Table, arrays: Addresses
) -> None:
    """From [outer, length, width] to [outer, indices.size, width]."""
    row, last, low, high = _part(outer * indices.size, width, task, tasks)
    while row < last:
        plane, first = divide(row, indices.size)
        source, target = arrays[0] + plane * length * width + low, arrays[1] + row * width + low
        run = min(indices.size - first, last - row)
        for k in range(run):
            copy_bytes(target + k * width, source + indices[first + k] * width, high - low)
        row += run


def take_rows(x: TensorMeta, axis: int, count: int) -> Callable[..., None]:
    """`launch(indices, (x, out))`, for `count` int64 indices that are all within the axis."""
    outer, width = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize
    tasks = _task_count(outer * count, outer * count * width)
    return _take.bind(_BYTES, tasks, outer if width else 0, x.shape[axis], width)


def checked_indices(indices: Array, length: int, op: str) -> Array:
    """A copy in int64, which no other thread can change after the check."""
    own = indices.astype(np.int64)
    if own.size and own.view(np.uint64).max() >= length:  # and so is any negative one
        require_indices(own.min(), own.max(), length, op)
    return own


@Staged
def gather(ctx: Context, x: TensorMeta, indices: TensorMeta, *, axis: int) -> StagedCall:
    launch, length = take_rows(x, axis, indices.size), x.shape[axis]

    def take(x: Array, indices: Array, out: Array) -> None:
        launch(checked_indices(indices, length, "gather"), (x, out))

    return with_output(ctx.outputs, take, is_recordable=False)  # NumPy checks the indices
