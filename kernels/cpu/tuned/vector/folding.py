"""Reads a matrix with few columns as wider rows of whole vectors, in which its columns repeat.

Per-column values are repeated along such a row, and per-column sums are folded back afterwards.
"""

import math
from typing import Any

from ..runtime.jit import Sums, inlined
from .simd import LANES, read, write

_WIDEST_ROW = 1024


def folded_width(rows: int, columns: int) -> int:
    """The narrowest row of whole vectors, unless it is too wide or there would not be two."""
    repeats = LANES // math.gcd(columns, LANES)
    return columns if repeats * columns > _WIDEST_ROW or rows < 2 * repeats else repeats * columns


@inlined
def repeat(row: Any, columns: int) -> None:
    """Copy the first `columns` values along the row."""
    for at in range(columns, row.size):
        write(row, at, read(row, at - columns))


@inlined
def fold(sums: Sums, columns: int) -> None:
    """Add the repeats of each column into the first."""
    for at in range(sums.size - 1, columns - 1, -1):
        write(sums, at - columns, read(sums, at - columns) + read(sums, at))
