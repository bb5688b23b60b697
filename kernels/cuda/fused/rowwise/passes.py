"""Queues the launches of passes.cuh, grid_stride.cuh and column_sums.cu."""

from typing import Any

from placeops.kernels.common import ceil_div
from placeops.registry import DType

from ...schedule import WARP, Buffer, Schedule, vector_width
from ...sources import Source
from . import tiling
from .tiling import THREADS, Family, Grid, Strips

_SUM_ITEMS = 8
_MOST_SERIAL_TERMS = 256
"""That one thread adds up in turn. More would let rounding errors build up."""


def launch(schedule: Schedule, family: Family, grid: Grid, /, **fields: Any) -> None:
    name = f"{family.name}_{grid.kernel}"
    schedule.launch(
        family.source, name, grid.blocks, grid.threads, geometry=grid.geometry, **fields
    )


def partials_for(schedule: Schedule, family: Family, states: int) -> Buffer:
    return schedule.scratch(states * family.state_bytes, "uint8")


def two_passes(
    schedule: Schedule, family: Family, grid: Grid, states: int, /, **fields: Any
) -> None:
    partials = partials_for(schedule, family, states)
    for kernel in ("reduce", "apply"):
        launch(schedule, family, grid._replace(kernel=kernel), partials=partials, **fields)


def over_rows(
    schedule: Schedule,
    family: Family,
    rows: int,
    length: int,
    more_geometry: dict[str, int] | None = None,
    /,
    **fields: Any,
) -> None:
    whole = tiling.whole_rows(family, rows, length)
    grid = whole or tiling.row_parts(family, rows, length, schedule.multiprocessors)
    grid.geometry.update(more_geometry or {})
    if whole:
        launch(schedule, family, grid, partials=None, **fields)
    else:
        two_passes(schedule, family, grid, grid.blocks, **fields)


def over_columns(
    schedule: Schedule, family: Family, shape: tuple[int, int, int], /, **fields: Any
) -> None:
    if whole := tiling.whole_columns(family, shape):
        launch(schedule, family, whole, partials=None, **fields)
        return
    strips = Strips.of(shape, family.width, tiling.line_columns(family.vector_bytes), family.small)
    grid = tiling.column_parts(family, strips, schedule.multiprocessors, family.width)
    two_passes(schedule, family, grid, grid.blocks * strips.columns * family.width, **fields)


def over_rows_and_columns(
    schedule: Schedule,
    family: Family,
    rows: int,
    length: int,
    results: list[Buffer | None],
    accumulator: DType,
    /,
    **fields: Any,
) -> None:
    """A gradient by rows that also sums each of its terms down the columns, into `results`."""
    multiprocessors, partials = schedule.multiprocessors, None
    grid = tiling.whole_rows(family, rows, length)
    if grid is None:
        first = tiling.row_parts(family, rows, length, multiprocessors)
        first.geometry.update(row_stride=0, rows_per_group=0)
        partials = partials_for(schedule, family, first.blocks)
        launch(schedule, family, first, partials=partials, sums=None, **fields)
        tile = THREADS * family.small * family.width
        tiles = {"chunk": tile, "parts": ceil_div(length, tile)}
        grid = Grid("apply", 0, THREADS, first.geometry | tiles)

    # As many blocks as run at once, and several rows a group, keep the partial sums small.
    parts, size = grid.geometry["parts"], grid.geometry["group_size"]
    per_block = grid.threads // size
    resident = multiprocessors * (2 * THREADS // grid.threads) * per_block
    rows_per_group = min(max(ceil_div(rows * parts, resident), 4), rows, _MOST_SERIAL_TERMS)
    rows_per_group = rows_per_group if any(results) else 1
    row_stride = ceil_div(rows, rows_per_group * per_block) * per_block
    geometry = grid.geometry | {"row_stride": row_stride, "rows_per_group": rows_per_group}
    grid = grid._replace(blocks=row_stride * parts // per_block, geometry=geometry)
    partial_rows = row_stride * min(size, WARP) // WARP
    sums = sums_for(schedule, results, partial_rows, accumulator)
    launch(schedule, family, grid, partials=partials, sums=sums, **fields)
    column_sums(schedule, sums, results)


def sums_for(
    schedule: Schedule, results: list[Buffer | None], partial_rows: int, accumulator: DType
) -> Buffer | None:
    """Scratch of [results, partial_rows, columns], unless no result is wanted."""
    wanted = next(filter(None, results), None)
    return wanted and schedule.scratch(len(results) * partial_rows * wanted.size, accumulator)


def column_sums(schedule: Schedule, sums: Buffer | None, results: list[Buffer | None]) -> None:
    """Adds up the partial rows of `sums_for`."""
    if sums is None:
        return
    wanted = next(filter(None, results))
    first, second = [*results, None][:2]
    shape = (len(results), sums.size // (len(results) * wanted.size), wanted.size)
    width = vector_width(sums.dtype, wanted.size)
    columns = tiling.SECTOR_BYTES // (width * sums.dtype.itemsize)
    strips = Strips.of(shape, width, columns, _SUM_ITEMS)
    grid = strips.grid("column_sums", min(strips.steps, _MOST_SERIAL_TERMS))
    parts = grid.geometry["parts"]
    partial_sums = sums_for(schedule, results, parts, sums.dtype) if parts > 1 else None
    types = {"First": (first or wanted).dtype, "Second": (second or wanted).dtype}
    source = Source.of(
        "fused/rowwise/column_sums.cu", T=sums.dtype, V=width, ITEMS=_SUM_ITEMS, **types
    )
    outputs = {"partial_sums": partial_sums, "first": first, "second": second}
    schedule.launch(source, *grid[:3], terms=sums, **outputs, geometry=grid.geometry)
    column_sums(schedule, partial_sums, results)
