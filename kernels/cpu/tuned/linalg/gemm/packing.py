"""Lays B out as the microkernel reads it: panels of PANEL columns, each with its rows in order.

The last panel is only as many vectors wide as it needs, and zeros fill its last vector.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from placeops.kernels.common import ceil_div
from placeops.registry import Array

from ....threads import task_count
from ...runtime.jit import In, Out, helper, inlined
from ...runtime.memory import FLOAT32, aligned
from ...runtime.thread_pool import Tasks
from ...vector.codegen import element_pointer, emit_shuffle
from ...vector.loops import over_vectors, split_range
from ...vector.scratch import scratch_row
from ...vector.simd import LANES, advance, load, prefetch, store, zeros
from .microkernel import PANEL

SQUARE = LANES * LANES
"""The scratch that `pack` needs."""


@inlined
def whole_vectors(count: int) -> int:
    return (count + LANES - 1) & -LANES


@intrinsic
def _transpose_square(_: Any, square: Any) -> Any:
    """In place. Each round interleaves the upper half of the rows with the lower half."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, half = ir.IntType(64), LANES // 2
        start = element_pointer(context, builder, square, arguments[0], word(0))
        start = builder.bitcast(start, ir.VectorType(ir.FloatType(), LANES).as_pointer())
        pointers = [builder.gep(start, [word(k)]) for k in range(LANES)]
        rows = [builder.load(pointer, align=4) for pointer in pointers]
        order = [k // 2 + k % 2 * LANES for k in range(LANES)]
        for _ in range(half.bit_length()):
            rows = [
                emit_shuffle(builder, upper, lower, (first + lane for lane in order))
                for upper, lower in zip(rows[:half], rows[half:], strict=True)
                for first in (0, half)
            ]
        for row, pointer in zip(rows, pointers, strict=True):
            builder.store(row, pointer, align=4)

    return types.none(square), emit


@over_vectors
def _copy_row(at: int, count: int, _: None, source: In, ahead: int, target: Out) -> None:
    prefetch(source, at + ahead)
    store(target, at, LANES, load(source, at, count))


@helper
def _pack_transposed(
    source: In, stride: int, depth: int, taps: int, width: int, square: Out, panel: Out
) -> None:
    pitch, channels = whole_vectors(width), depth // taps
    for column in range(0, width, LANES):
        channel = tap = 0
        for k in range(0, depth, LANES):
            count = min(depth - k, LANES)
            for j in range(LANES):
                at = (column + j) * stride + k
                prefetch(source, at + 4 * LANES)
                if column + j >= width:
                    store(square, j * LANES, LANES, zeros(source))
                elif count == LANES:
                    store(square, j * LANES, LANES, load(source, at, LANES))
                else:
                    store(square, j * LANES, LANES, load(source, at, count))
            _transpose_square(square)
            for j in range(count):
                row = tap * channels + channel
                store(panel, row * pitch + column, LANES, load(square, j * LANES, LANES))
                channel, tap = (channel + 1, 0) if tap + 1 == taps else (channel, tap + 1)


@helper
def pack(
    source: In,
    stride: int,
    transposed: bool,
    depth: int,
    taps: int,
    columns: int,
    square: Out,
    panels: Out,
) -> None:
    """From rows of B that are `stride` apart or, if `transposed`, from its columns.

    A filter's column holds each channel's `taps` together. They are parted, so that a tap's
    channels follow each other as they do in the image.
    """
    if transposed:
        for left in range(0, columns, PANEL):
            width, panel = min(columns - left, PANEL), advance(panels, left * depth)
            _pack_transposed(
                advance(source, left * stride), stride, depth, taps, width, square, panel
            )
        return
    for k in range(depth):
        for left in range(0, columns, PANEL):
            width = min(columns - left, PANEL)
            row = advance(panels, left * depth + k * whole_vectors(width))
            _copy_row(0, width, None, advance(source, k * stride + left), 8 * stride, row)


@Tasks.for_dtypes("float32")
def _pack_all(
    task: int, tasks: int, transposed: bool, depth: int, taps: int, columns: int, b: In, out: Out
) -> None:
    square, panels = scratch_row(SQUARE, np.float32), -(-columns // PANEL)
    first, last = split_range(b.size // (depth * columns) * panels, task, tasks)
    for item in range(first, last):
        matrix, left = item // panels, item % panels * PANEL
        source = advance(b, matrix * depth * columns + left * (depth if transposed else 1))
        target = advance(out, (matrix * whole_vectors(columns) + left) * depth)
        stride, width = depth if transposed else columns, min(columns - left, PANEL)
        pack(source, stride, transposed, depth, taps, width, square, target)


def packed_size(depth: int, columns: int) -> int:
    return depth * ceil_div(columns, LANES) * LANES


def packed(
    b: Array, matrices: int, depth: int, columns: int, *, transposed: bool, taps: int = 1
) -> Array:
    """Whole matrices, packed."""
    panels = aligned((matrices * packed_size(depth, columns),), FLOAT32)
    tasks = min(task_count(12 * panels.size), matrices * ceil_div(columns, PANEL))
    _pack_all.bind(FLOAT32, tasks, transposed, depth, taps, columns)(b, panels)
    return panels
