"""Chooses the sizes for the walks in walks.cuh."""

from typing import Any

from placeops.kernels.common import ceil_div
from placeops.registry import TensorMeta

from .launch import WARP, Launch, blocks_to_fill, power_of_two
from .sources import Instance

THREADS = 256
FEWEST_LOADS, MOST_LOADS = 4, 32
"""Per thread and piece. Fewer would not hide latency; more would let rounding errors build up."""
LINE_BYTES = 128


def threads_for(items: int) -> int:
    return power_of_two(items, WARP, THREADS)


def parts_for(blocks: int, loads: int) -> int:
    """Into how many parts to cut the work of `blocks` blocks whose threads make `loads` loads."""
    to_fill = min(ceil_div(blocks_to_fill(), max(blocks, 1)), loads // FEWEST_LOADS)
    return max(to_fill, ceil_div(loads, MOST_LOADS))


def band_columns(vectors: int, vector_bytes: int) -> int:
    """How many of a row's vectors a `Band` spans: at most one cache line."""
    return power_of_two(vectors, 1, min(WARP, LINE_BYTES // vector_bytes))


def over_rows(code: Instance, name: str, rows: int, length: int, /, **scalars: Any) -> Launch:
    """A kernel in which each `Row` has a team. One above a warp is a block of its own."""
    team = power_of_two(ceil_div(length // code.width, FEWEST_LOADS), 1, THREADS)
    threads = team if team > WARP else THREADS
    blocks = ceil_div(rows, threads // team)
    return Launch(code, name, blocks, threads, rows=rows, length=length, team_size=team, **scalars)


def is_wide(vector: TensorMeta | None, x: TensorMeta) -> bool:
    """Is this scale or bias in float32 beside 16-bit elements?"""
    return vector is not None and vector.dtype != x.dtype
