"""Rows of per-column values, for arrays whose last axis does not fill whole vectors.

Such an array is read as wider rows, in which its columns repeat. Parameters are repeated along a
row of that width, and sums are folded back afterwards.
"""

import math
from typing import Any

from .jit import Sums, inlined
from .simd import LANES, read, write

_WIDEST_ROW = 1024


def folded_width(rows: int, columns: int) -> int:
    """The narrowest row of whole vectors, unless it is too wide or there would not be two."""
    repeats = LANES // math.gcd(columns, LANES)
    return columns if repeats * columns > _WIDEST_ROW or rows < 2 * repeats else repeats * columns


@inlined
def repeat_columns(row: Any, columns: int) -> None:
    """Copy the first `columns` values along the row."""
    for at in range(columns, row.size):
        write(row, at, read(row, at - columns))


@inlined
def fold_columns(sums: Sums, columns: int) -> None:
    """Add the repeats of each column into the first."""
    for at in range(sums.size - 1, columns - 1, -1):
        write(sums, at - columns, read(sums, at - columns) + read(sums, at))
