"""Sizes the tiles, groups and parts of the geometries in rows.cuh and columns.cuh."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from placeops.kernels.common import ceil_div
from placeops.registry import DType, compute_dtype

from ...schedule import WARP, next_power_of_two
from ...sources import Source

THREADS, LARGE_THREADS = 256, 512
SECTOR_BYTES, LINE_BYTES = 32, 128
_CACHED_BYTES = 8 << 20
"""A longer scale would leave the L2 cache between two rows, so such rows are read side by side."""
_BLOCK_OVERHEAD_STEPS = 8
"""What starting and ending a strip's block costs on an H100, in loads per thread."""


@dataclass(frozen=True)
class KernelSet:
    """The kernels of one .cu file: `<name>_small`, `_large`, `_reduce` and `_apply`.

    The first two hold a row in registers, in up to `small` or `large` vectors per thread.
    The other two are the passes over a longer row. A vector has `width` elements.
    """

    name: str
    source: Source
    width: int
    vector_bytes: int
    small: int
    large: int
    state_bytes: int
    """The size of one reduction's State."""

    @classmethod
    def of(
        cls,
        name: str,
        dtype: DType,
        width: int,
        *,
        inputs: int,
        state: int,
        column_sums: int = 0,
        most_items: int = 32,
        **parameters: DType | int | str,
    ) -> "KernelSet":
        """Sizes the tiles to fit the registers.

        `state` is the number of accumulators in a reduction's State, and `column_sums` the number
        of sums that are kept for each column.
        """
        accumulator = compute_dtype(dtype).itemsize
        registers = inputs * ceil_div(width * dtype.itemsize, 4)
        registers += column_sums * width * accumulator // 4
        # A thread has 80 registers in `_small` and 128 in `_large`. These budgets are the tile's;
        # the rest are for arithmetic, which takes twice as many in float64.
        budgets = (48, 72) if column_sums else (32, 80)
        most_items = min(most_items, 10) if column_sums else most_items  # each keeps an address
        small = min(budgets[0] // registers, most_items, 16)
        large = min((budgets[1] if accumulator == 4 else 56) // registers, most_items)
        sizes = {"SMALL": small, "LARGE": large, "STATE_BYTES": state * accumulator}
        source = Source.of(f"fused/rowwise/{name}.cu", T=dtype, V=width, **sizes, **parameters)
        return cls(name, source, width, width * dtype.itemsize, small, large, state * accumulator)


class Grid(NamedTuple):
    kernel: str
    """The suffix of the kernel's name, such as "small"."""
    blocks: int
    threads: int
    geometry: dict[str, Any]


def group_size(kernels: KernelSet, vectors: int, items: int) -> int:
    """Returns how many threads share a row.

    It does not depend on the number of rows, so neither do the bits of a row's result.
    """
    threads = ceil_div(vectors, items)
    if threads > WARP:
        return ceil_div(threads, WARP) * WARP
    half_line = min(vectors, LINE_BYTES // 2 // kernels.vector_bytes)
    return next_power_of_two(max(threads, half_line), 1, WARP)


def over_groups(kernel: str, groups: int, geometry: dict[str, Any]) -> Grid:
    size = geometry["group_size"]
    threads = size if size > WARP else min(THREADS, ceil_div(groups * size, WARP) * WARP)
    return Grid(kernel, ceil_div(groups * size, threads), threads, geometry)


def whole_rows(kernels: KernelSet, rows: int, length: int) -> Grid | None:
    """Returns the grid that reads each row once, or None if a row outgrows a block's registers."""
    vectors = length // kernels.width
    for kernel, items, threads in (
        ("small", kernels.small, THREADS),
        ("large", kernels.large, LARGE_THREADS),
    ):
        if vectors <= items * threads:
            geometry = {"rows": rows, "length": length, "chunk": length, "parts": 1}
            geometry |= {"partials_per_row": 0, "is_interleaved": False}
            geometry |= {"group_size": group_size(kernels, vectors, items)}
            return over_groups(kernel, rows, geometry)
    return None


def steps_per_part(steps: int, lines: int, multiprocessors: int, step_over_state: float) -> int:
    """Returns how many steps each part of a long reduction gets. A step is one load per thread.

    There are `lines` reductions of `steps` steps each. `step_over_state` is the bytes that a block
    loads in one step, over those of a part's state.

    Many blocks keep every multiprocessor busy to the end. But each block of the second launch
    reads the states of all its line's parts, which should stay below a sixteenth of its data:
    parts * state < steps / parts * step / 16.
    """
    to_fill = min(ceil_div(2 * multiprocessors, lines), steps // 2)
    cheap = min(math.sqrt(steps * step_over_state / 16), steps // 8, 64 * multiprocessors / lines)
    return ceil_div(steps, max(1, to_fill, int(cheap)))


def row_parts(kernels: KernelSet, rows: int, length: int, multiprocessors: int) -> Grid:
    step = THREADS * kernels.width
    ratio = THREADS * kernels.vector_bytes / kernels.state_bytes
    chunk = step * steps_per_part(ceil_div(length, step), rows, multiprocessors, ratio)
    parts = ceil_div(length, chunk)
    geometry = {"rows": rows, "length": length, "chunk": chunk, "parts": parts}
    geometry |= {"partials_per_row": parts, "group_size": THREADS}
    geometry |= {"is_interleaved": length // kernels.width * kernels.vector_bytes > _CACHED_BYTES}
    return Grid("reduce", rows * parts, THREADS, geometry)


class ColumnTiling(NamedTuple):
    """Cuts [outer, length, inner] into strips for a reduction along `length`, as in columns.cuh.

    A block takes a strip that is `columns` vectors wide, with `depth` threads for each column.
    """

    outer: int
    length: int
    inner: int
    width: int
    """The number of columns for each outer index, padding included."""
    columns: int
    depth: int

    @classmethod
    def of(
        cls,
        shape: tuple[int, int, int],
        lanes: int,
        least_columns: int,
        items: int,
        *,
        padded: bool = False,
    ) -> "ColumnTiling":
        """Chooses the depth at which a thread has about `items` vectors.

        If `padded`, no strip spans two outer indices.
        """
        outer, length, inner = shape
        vectors = inner // lanes
        depth = next_power_of_two(
            ceil_div(length, items), 1, THREADS // next_power_of_two(vectors, 1, least_columns)
        )
        columns = next_power_of_two(vectors * (1 if padded else outer), 1, THREADS // depth)
        width = ceil_div(vectors, columns) * columns if padded else vectors
        return cls(outer, length, inner, width, columns, max(depth, WARP // columns))

    @property
    def strips(self) -> int:
        return ceil_div(self.outer * self.width, self.columns)

    @property
    def steps(self) -> int:
        return ceil_div(self.length, self.depth)

    def grid(self, kernel: str, steps_per_part: int) -> Grid:
        parts = ceil_div(self.steps, steps_per_part)
        geometry = self._asdict() | {"chunk": steps_per_part * self.depth, "parts": parts}
        del geometry["depth"]
        return Grid(kernel, self.strips * parts, self.columns * self.depth, geometry)


def line_columns(vector_bytes: int, lines: int = 1) -> int:
    """Returns how many columns span this many cache lines."""
    return min(WARP, lines * LINE_BYTES // vector_bytes)


def whole_columns(kernels: KernelSet, shape: tuple[int, int, int]) -> Grid | None:
    """Returns the grid that reads each column once.

    It is None if a strip that is half a cache line wide does not fit a block's registers.
    """
    columns = line_columns(kernels.vector_bytes)
    for kernel, items, least_columns in (
        ("small", kernels.small, columns),
        ("large", kernels.large, columns // 2),
    ):
        column_tiling = ColumnTiling.of(shape, kernels.width, least_columns, items)
        if column_tiling.steps <= items:
            return column_tiling.grid(kernel, column_tiling.steps)
    return None


def column_parts(column_tiling: ColumnTiling, multiprocessors: int) -> Grid:
    """Cuts the strips into the parts that take least time, with two blocks to a multiprocessor.

    A block has a reduction for each lane to start and to end, so a few full waves are best.
    """
    strips, steps, wave = column_tiling.strips, column_tiling.steps, 2 * multiprocessors
    choices = [ceil_div(steps, max(1, waves * wave // strips)) for waves in range(1, 9)]

    def cost(own: int) -> int:
        return ceil_div(strips * ceil_div(steps, own), wave) * (own + _BLOCK_OVERHEAD_STEPS)

    return column_tiling.grid("reduce", min([steps, *choices], key=cost))
