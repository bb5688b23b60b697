"""Queues the launches of passes.cuh, grid_stride.cuh and column_sums.cu."""

from typing import Any

from placeops.kernels.common import ceil_div
from placeops.registry import DType

from ...schedule import WARP, Buffer, Schedule, vector_width
from ...sources import Source
from . import tiling
from .tiling import THREADS, ColumnTiling, Grid, KernelSet

_SUM_ITEMS = 8
_MOST_SERIAL_TERMS = 256
"""One thread adds up at most this many terms in turn, so that rounding errors stay small."""


def launch(schedule: Schedule, kernels: KernelSet, grid: Grid, /, **fields: Any) -> None:
    name = f"{kernels.name}_{grid.kernel}"
    schedule.launch(
        kernels.source, name, grid.blocks, grid.threads, geometry=grid.geometry, **fields
    )


def partials_for(schedule: Schedule, kernels: KernelSet, states: int) -> Buffer:
    return schedule.scratch(states * kernels.state_bytes, "uint8", "partials")


def two_passes(
    schedule: Schedule, kernels: KernelSet, grid: Grid, states: int, /, **fields: Any
) -> None:
    partials = partials_for(schedule, kernels, states)
    for kernel in ("reduce", "apply"):
        launch(schedule, kernels, grid._replace(kernel=kernel), partials=partials, **fields)


def over_rows(
    schedule: Schedule,
    kernels: KernelSet,
    rows: int,
    length: int,
    more_geometry: dict[str, int] | None = None,
    /,
    **fields: Any,
) -> None:
    whole = tiling.whole_rows(kernels, rows, length)
    grid = whole or tiling.row_parts(kernels, rows, length, schedule.multiprocessors)
    grid.geometry.update(more_geometry or {})
    if whole:
        launch(schedule, kernels, grid, partials=None, **fields)
    else:
        two_passes(schedule, kernels, grid, grid.blocks, **fields)


def over_columns(
    schedule: Schedule, kernels: KernelSet, shape: tuple[int, int, int], /, **fields: Any
) -> None:
    if whole := tiling.whole_columns(kernels, shape):
        launch(schedule, kernels, whole, partials=None, **fields)
        return
    columns = tiling.line_columns(kernels.vector_bytes)
    column_tiling = ColumnTiling.of(shape, kernels.width, columns, kernels.small)
    grid = tiling.column_parts(column_tiling, schedule.multiprocessors)
    states = grid.blocks * column_tiling.columns * kernels.width
    two_passes(schedule, kernels, grid, states, **fields)


def over_rows_and_columns(
    schedule: Schedule,
    kernels: KernelSet,
    rows: int,
    length: int,
    results: list[Buffer | None],
    accumulator: DType,
    /,
    **fields: Any,
) -> None:
    """Queues a row-wise gradient that also sums its terms down the columns, into `results`."""
    multiprocessors, partials = schedule.multiprocessors, None
    grid = tiling.whole_rows(kernels, rows, length)
    if grid is None:
        first = tiling.row_parts(kernels, rows, length, multiprocessors)
        first.geometry.update(row_stride=0, rows_per_group=0)
        partials = partials_for(schedule, kernels, first.blocks)
        launch(schedule, kernels, first, partials=partials, sums=None, **fields)
        parts, wave = ceil_div(length, THREADS * kernels.small * kernels.width), 2 * multiprocessors
        if 2 * parts > wave:  # shorter tiles, so that the blocks come in full waves
            parts = ceil_div(parts, wave) * wave
        chunk = ceil_div(length, parts * WARP * kernels.width) * WARP * kernels.width
        tiles = {"chunk": chunk, "parts": ceil_div(length, chunk)}
        grid = Grid("apply", 0, THREADS, first.geometry | tiles)

    # To keep the partial sums few, launch only the blocks that run at once, and give each group
    # several rows.
    parts, size = grid.geometry["parts"], grid.geometry["group_size"]
    per_block = grid.threads // size
    resident = multiprocessors * (2 * THREADS // grid.threads) * per_block
    groups = max(1, resident // parts)
    rows_per_group = min(max(ceil_div(rows, groups), 4), rows, _MOST_SERIAL_TERMS)
    rows_per_group = rows_per_group if any(results) else 1
    row_stride = ceil_div(rows, rows_per_group * per_block) * per_block
    geometry = grid.geometry | {"row_stride": row_stride, "rows_per_group": rows_per_group}
    grid = grid._replace(blocks=row_stride * parts // per_block, geometry=geometry)
    partial_rows = row_stride * min(size, WARP) // WARP
    sums = sums_for(schedule, results, partial_rows, accumulator)
    launch(schedule, kernels, grid, partials=partials, sums=sums, **fields)
    column_sums(schedule, sums, results)


def sums_for(
    schedule: Schedule, results: list[Buffer | None], partial_rows: int, accumulator: DType
) -> Buffer | None:
    """Allocates scratch of [results, partial_rows, columns], or None if no result is wanted."""
    wanted = next(filter(None, results), None)
    return wanted and schedule.scratch(len(results) * partial_rows * wanted.size, accumulator)


def column_sums(schedule: Schedule, sums: Buffer | None, results: list[Buffer | None]) -> None:
    """Queues the launches that add up the partial rows in the scratch from `sums_for`."""
    if sums is None:
        return
    wanted = next(filter(None, results))
    first, second = [*results, None][:2]
    shape = (len(results), sums.size // (len(results) * wanted.size), wanted.size)
    width = vector_width(sums.dtype, wanted.size)
    columns = tiling.SECTOR_BYTES // (width * sums.dtype.itemsize)
    column_tiling = ColumnTiling.of(shape, width, columns, _SUM_ITEMS)
    grid = column_tiling.grid("column_sums", min(column_tiling.steps, _MOST_SERIAL_TERMS))
    parts = grid.geometry["parts"]
    partial_sums = sums_for(schedule, results, parts, sums.dtype) if parts > 1 else None
    types = {"First": (first or wanted).dtype, "Second": (second or wanted).dtype}
    source = Source.of(
        "fused/rowwise/column_sums.cu", T=sums.dtype, V=width, ITEMS=_SUM_ITEMS, **types
    )
    outputs = {"partial_sums": partial_sums, "first": first, "second": second}
    schedule.launch(source, *grid[:3], terms=sums, **outputs, geometry=grid.geometry)
    column_sums(schedule, partial_sums, results)
