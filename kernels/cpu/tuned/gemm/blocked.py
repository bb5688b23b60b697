"""The loops around the microkernel, as in Goto's algorithm with A and B changing places.

A block of B stays in the second cache while all the rows of a task pass by it, ROWS at a time.
Each block of terms is summed from zero and added to the output, which keeps long sums accurate.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from placeops.kernels.common import Axis, ceil_div
from placeops.opdefs.epiloguekit import ACTIVATIONS

from ..jit import In, Out, inlined
from ..loops import share
from ..operands import scratch_row
from ..pool import Tasks
from ..primitives.pointers import Table, divide, offsets_of
from ..simd import LANES, prefetch, skip
from .epilogue import IDENTITY, finish, part
from .microkernel import PANEL, ROWS, multiply_tile
from .packing import FLOAT32, SQUARE, pack, whole_vectors
from .partition import partition

_MOST_TERMS = 576
_BLOCK_ELEMENTS = 1152 * PANEL
"""Of B. The second cache holds two such blocks: the one in use, and the next."""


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
def _find_rows(first: int, height: int, grid: Table, rows: Any) -> None:
    rest, pixel = divide(first, grid[2])
    image, line = divide(rest, grid[1])
    for r in range(ROWS):
        rows[r] = image * grid[3] + line * grid[4] + pixel * grid[5]
        if r + 1 < height:
            pixel += 1
            if pixel == grid[2]:
                pixel, line = 0, line + 1
                if line == grid[1]:
                    line, image = 0, image + 1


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
    scratch = scratch_row(ROWS * PANEL + SQUARE + (span * terms if stride else 0), np.float32)
    tile, square, packed = (
        scratch,
        skip(scratch, ROWS * PANEL),
        skip(scratch, ROWS * PANEL + SQUARE),
    )
    rows, nothing = np.empty(ROWS, np.int64), bias[:0]
    first, last = share(matrices * row_parts * column_parts, task, tasks)
    for item in range(first, last):
        rest, row_part = divide(item, row_parts)
        matrix, column_part = divide(rest, column_parts)
        a_at, b_at = offsets_of(matrix, batch)
        top, bottom = share(-(-height // ROWS), row_part, row_parts)
        start, stop = share(-(-columns // PANEL), column_part, column_parts)
        start, stop = start * PANEL, min(stop * PANEL, columns)
        step = min(-(-PANEL // (bottom - top)), LANES)
        for block_left in range(start, stop, span):
            block_right, k = min(block_left + span, stop), 0
            for block in range(0, blocks.size, 4):
                some_runs = runs[blocks[block] : blocks[block + 1]]
                source, length = skip(a, a_at + blocks[block + 2]), blocks[block + 3]
                count = some_runs.size * length
                is_last = k + count == depth
                if stride:
                    at = block_left * stride + k if transposed else k * stride + block_left
                    width = block_right - block_left
                    pack(skip(b, b_at + at), stride, transposed, count, 1, width, square, packed)
                for row in range(top * ROWS, bottom * ROWS, ROWS):
                    high = min(height - row, ROWS)
                    _find_rows(row, high, grid, rows)
                    fetched = (row // ROWS - top) * count * step
                    for left in range(block_left, block_right, PANEL):
                        width = min(block_right - left, PANEL)
                        at = matrix * out_stride + row * pitch + left
                        for r in range(high):
                            for c in range(at + r * pitch, at + r * pitch + width, LANES):
                                prefetch(out, c)
                                if residual.size:
                                    prefetch(residual, c)
                        if stride:
                            panel = skip(packed, (left - block_left) * count)
                        else:
                            panel = skip(b, b_at + left * depth + k * whole_vectors(width))
                        # The same panel's place in the next block.
                        after = span * depth - k * PANEL if is_last else count * PANEL
                        wanted = stride == 0 and fetched < count * PANEL
                        ahead = skip(panel, after + fetched if wanted else 0)
                        pace = step if wanted else 0
                        multiply_tile(
                            high, width, source, rows, some_runs, length, panel, ahead, pace, tile
                        )
                        finish(
                            high,
                            width,
                            tile,
                            PANEL,
                            part(bias, matrix * columns + left) if is_last else nothing,
                            skip(out, at) if k else part(residual, at),
                            activation if is_last else IDENTITY,
                            skip(out, at),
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
    matrices = int(np.prod([axis.size for axis in batch]))
    height, depth = rows.images * rows.lines * rows.pixels, len(runs) * length
    blocks = _blocks(len(runs), length)
    terms = (blocks[0][1] - blocks[0][0]) * blocks[0][3]
    span = min(max(_BLOCK_ELEMENTS // terms // PANEL, 1), ceil_div(columns, PANEL)) * PANEL
    tasks, *parts = partition(matrices, height, columns, depth)
    layout = (matrices * columns, columns) if side_by_side else (columns, height * columns)
    sizes = matrices, height, columns, depth, *parts, span, terms, *layout
    tables = (
        (*sizes, transposed, ACTIVATIONS.index(activation)),
        rows,
        runs,
        blocks,
        [(size, *strides) for size, strides in batch],
    )
    return _gemm.bind(FLOAT32, tasks, *(np.array(each, np.int64) for each in tables))
