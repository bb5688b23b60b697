"""Launches transpose.cu, or a strided copy where the innermost axis stays in place."""

import math

from placeops.kernels.common import broadcast_strides, ceil_div, coalesce
from placeops.registry import Shape

from ..generated import primitive
from ..offsets import MAX_RANK, offset_calculator
from ..schedule import VECTOR_BYTES, Buffer, Schedule, as_bits, next_power_of_two
from ..sources import Source

_THREADS = 256
_TILE_ELEMENTS, _TILE_BYTES, _MIN_SIDE = 4096, 16384, 4
_SPARSEST_TILE = 8
"""A matrix smaller than a tile divided by this is quicker to copy directly."""


def transpose(schedule: Schedule, x: Buffer, out: Buffer, perm: Shape) -> None:
    """Queue one launch."""
    if out.size == 0:
        return
    strides = [broadcast_strides(x.shape, x.shape)[axis] for axis in perm]
    rows, *batch = coalesce(out.shape, strides, broadcast_strides(out.shape, out.shape))
    columns = next((axis for axis in batch if axis.strides[0] == 1), None)
    tile = min(_TILE_ELEMENTS, _TILE_BYTES // x.dtype.itemsize)
    if columns is None or rows.size * columns.size * _SPARSEST_TILE < tile:
        primitive(schedule, "transpose", [x], out, perm=perm)
        return
    x, out = as_bits(x), as_bits(out)
    batch.remove(columns)

    # Square, unless the matrix is narrower than that in one direction.
    side = next_power_of_two(math.isqrt(tile), 1, tile)
    height = next_power_of_two(
        rows.size, _MIN_SIDE, tile // next_power_of_two(columns.size, _MIN_SIDE, side)
    )
    width = tile // height
    row_tiles, column_tiles = ceil_div(rows.size, height), ceil_div(columns.size, width)
    vector = VECTOR_BYTES // x.dtype.itemsize
    schedule.launch(
        Source.of(
            "primitives/transpose.cu",
            T=x.dtype,
            TILE=tile,
            MIN_SIDE=_MIN_SIDE,
            OPERANDS=2,
            MAX_RANK=MAX_RANK,
        ),
        "transpose",
        row_tiles * column_tiles * math.prod(axis.size for axis in batch),
        _THREADS,
        x=x,
        out=out,
        rows=rows.size,
        columns=columns.size,
        x_stride=rows.strides[0],
        out_stride=columns.strides[1],
        row_bits=height.bit_length() - 1,
        column_bits=width.bit_length() - 1,
        vector_loads=columns.size % vector == 0 and x.alignment >= VECTOR_BYTES,
        vector_stores=rows.size % vector == 0,
        row_tiles=row_tiles,
        column_tiles=column_tiles,
        batch=offset_calculator(batch),
    )
