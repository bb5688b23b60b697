"""The loops around the microkernel, as in Goto's algorithm with A and B changing places.

A block of B stays in L2 while all the rows of a task pass by it, ROWS at a time.
Each block of terms is summed from zero and added to the output, which keeps long sums accurate.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from placeops.kernels.common import Axis, ceil_div

from ...runtime.jit import In, Out, helper, inlined
from ...runtime.memory import FLOAT32
from ...runtime.pointers import Table, divide, offsets_of
from ...runtime.thread_pool import Tasks
from ...vector.loops import split_range
from ...vector.scratch import scratch_row
from ...vector.simd import LANES, advance
from .epilogue import ACTIVATION_CODES, IDENTITY, activate, advance_if_present, clamp_bounds
from .microkernel import PANEL, ROWS, multiply_tile
from .packing import SQUARE, pack, whole_vectors
from .partition import partition

_MOST_TERMS = 576
_BLOCK_ELEMENTS = 1152 * PANEL
"""The size of a block of B. L2 holds two such blocks: the one in use, and the next."""


class Rows(NamedTuple):
    """Where the rows of A start: a grid of images, lines and pixels, each with a stride."""

    images: int
    lines: int
    pixels: int
    image_stride: int
    line_stride: int
    pixel_stride: int

    @classmethod
    def of_matrix(cls, count: int, stride: int) -> Rows:
        return cls(1, 1, count, 0, 0, stride)


@inlined
def _next_rows(position: Any, height: int, grid: Table, rows: Any) -> tuple[int, int, int]:
    """Fills `rows` from an image, line and pixel, and gives the position after them."""
    image, line, pixel = position
    for r in range(ROWS):
        if r < height:
            offset = image * grid[3] + line * grid[4] + pixel * grid[5]
            pixel += 1
            if pixel == grid[2]:
                pixel, line = 0, line + 1
                if line == grid[1]:
                    line, image = 0, image + 1
        rows[r] = offset
    return image, line, pixel


@helper
def _multiply_block(
    top: int,
    bottom: int,
    columns: int,
    a: Any,
    b: Any,
    bias: In,
    addend: In,
    activation: int,
    out: Out,
    pitch: int,
) -> None:
    """Rows `top` to `bottom` of A, times one block of B.

    Panels are `depth` terms long, and the block starts at term `k` of each. The same panel's
    place in the next block is `after` further on.
    """
    (source, grid, runs, length, rows), (panels, depth, k, after) = a, b
    rest, pixel = divide(top, grid[2])
    position, (low, high) = (*divide(rest, grid[1]), pixel), clamp_bounds(activation)
    count, fetched = runs.size * length, 0
    step = min(-(-PANEL * ROWS // (bottom - top)), LANES) if after else 0
    row_step = min(-(-ROWS * grid[5] // count), LANES)
    step = max(step, 4) if after else 0
    for row in range(top, bottom, ROWS):
        height = min(bottom - row, ROWS)
        position = _next_rows(position, height, grid, rows)
        if fetched >= count * PANEL:
            step = after = fetched = 0
        for left in range(0, columns, PANEL):
            width, at = min(columns - left, PANEL), row * pitch + left
            panel = advance(panels, left * depth + k * whole_vectors(width))
            ahead, pace = advance(panel, after + fetched), step
            if left == 0 and step == 0:  # then the rows of A that come next
                ahead, pace = advance(source, rows[0] + runs[-1] + ROWS * grid[5]), row_step
            epilogue = (
                advance_if_present(bias, left),
                advance_if_present(addend, at),
                low,
                high,
                advance(out, at),
            )
            multiply_tile(
                height, width, source, rows, runs, length, panel, ahead, pace, epilogue, pitch
            )
        activate(activation, advance(out, row * pitch), height, columns, pitch)
        fetched += count * step


@Tasks.for_dtypes("float32")
def _gemm(
    task: int,
    tasks: int,
    sizes: Table,
    grid: Table,
    runs: Table,
    blocks: Table,
    batch: Table,
    stride: int,
    a: In,
    b: In,
    bias: In,
    residual: In,
    out: Out,
) -> None:
    """A `stride` of 0 says that b is packed. Otherwise each block is packed here, as it is used."""
    matrices, height, columns, depth = sizes[0], sizes[1], sizes[2], sizes[3]
    row_parts, column_parts, span, terms = sizes[4], sizes[5], sizes[6], sizes[7]
    pitch, out_stride, transposed, activation = sizes[8], sizes[9], sizes[10] != 0, sizes[11]
    square = scratch_row(SQUARE + span * terms if stride else 0, np.float32)
    packed, rows = advance(square, SQUARE), np.empty(ROWS, np.int64)
    first, last = split_range(matrices * row_parts * column_parts, task, tasks)
    for item in range(first, last):
        matrix, cell = divide(item, row_parts * column_parts)
        # A thread's tasks are neighbours, so that it reads only a part of the larger operand.
        if height > columns:
            row_part, column_part = divide(cell, column_parts)
        else:
            column_part, row_part = divide(cell, row_parts)
        a_at, b_at = offsets_of(matrix, batch)
        top, bottom = split_range(-(-height // ROWS), row_part, row_parts)
        start, stop = split_range(-(-columns // PANEL), column_part, column_parts)
        top, bottom, stop = top * ROWS, min(bottom * ROWS, height), min(stop * PANEL, columns)
        for left in range(start * PANEL, stop, span):
            width, at, k = min(stop - left, span), matrix * out_stride + left, 0
            for block in range(0, blocks.size, 4):
                some_runs, length = runs[blocks[block] : blocks[block + 1]], blocks[block + 3]
                count = some_runs.size * length
                is_last = k + count == depth
                if stride:
                    corner = left * stride + k if transposed else k * stride + left
                    source = advance(b, b_at + corner)
                    pack(source, stride, transposed, count, 1, width, square, packed)
                    panels, layout = packed, (count, 0, 0)
                else:
                    after = span * depth - k * PANEL if is_last else count * PANEL
                    panels, layout = advance(b, b_at + left * depth), (depth, k, after)
                _multiply_block(
                    top,
                    bottom,
                    width,
                    (advance(a, a_at + blocks[block + 2]), grid, some_runs, length, rows),
                    (panels, *layout),
                    advance_if_present(bias, matrix * columns + left) if is_last else bias[:0],
                    advance(out, at) if k else advance_if_present(residual, at),
                    activation if is_last else IDENTITY,
                    advance(out, at),
                    pitch,
                )
                k += count


def _blocks(runs: int, length: int) -> list[tuple[int, int, int, int]]:
    """Even blocks of terms, as a range of runs, an offset into each, and a length."""
    if length <= _MOST_TERMS:
        size = ceil_div(runs, ceil_div(runs, _MOST_TERMS // length))
        return [(at, min(at + size, runs), 0, length) for at in range(0, runs, size)]
    size = ceil_div(length, ceil_div(length, _MOST_TERMS) * LANES) * LANES
    cuts = range(0, length, size)
    return [(run, run + 1, at, min(size, length - at)) for run in range(runs) for at in cuts]


def stage_gemm(
    rows: Rows,
    runs: Sequence[int] | np.ndarray[Any, Any],
    length: int,
    columns: int,
    *,
    batch: Sequence[Axis] = (),
    side_by_side: bool = False,
    transposed: bool = False,
    activation: str = "identity",
) -> Callable[..., None]:
    """A function of (stride, a, b, bias, residual, out), with no size 0.

    A row of A is `length` terms at each offset in `runs`. The axes of `batch` have a stride for A
    and one for B. The products follow each other in `out`, or lie `side_by_side` in each row.
    """
    matrices = math.prod([axis.size for axis in batch])
    height, depth = rows.images * rows.lines * rows.pixels, len(runs) * length
    blocks = _blocks(len(runs), length)
    terms = (blocks[0][1] - blocks[0][0]) * blocks[0][3]
    span = min(max(_BLOCK_ELEMENTS // terms // PANEL, 1), ceil_div(columns, PANEL)) * PANEL
    tasks, *parts = partition(matrices, height, columns, depth)
    layout = (matrices * columns, columns) if side_by_side else (columns, height * columns)
    sizes = matrices, height, columns, depth, *parts, span, terms, *layout
    return _gemm.bind(
        FLOAT32,
        tasks,
        np.array((*sizes, transposed, ACTIVATION_CODES[activation]), np.int64),
        np.array(rows[:], np.int64),
        np.array(runs, np.int64),
        np.array(blocks, np.int64),
        np.array([(size, *strides) for size, strides in batch], np.int64),
    )
