"""Cuts a batch of products into tasks. No sum is cut, so the results do not depend on it."""

from placeops.kernels.common import ceil_div

from ....threads import task_count, thread_count
from .microkernel import PANEL, ROWS

_FLOPS_PER_BYTE = 6
"""The microkernel does this many operations in the time that streaming a byte takes."""
_IMBALANCE = 0.2
"""The share of one task for which the other threads are expected to wait at the end."""


def tasks_for(flops: int, elements: int) -> int:
    return task_count(flops // _FLOPS_PER_BYTE + 8 * elements)


def partition(matrices: int, height: int, columns: int, depth: int) -> tuple[int, int, int]:
    """The tasks, and the parts of each matrix's rows and of its columns.

    Each part of the rows reads B anew, and each part of the columns reads A anew.
    """
    elements = matrices * ((height + columns) * depth + height * columns)
    most = tasks_for(2 * matrices * height * columns * depth, elements)
    tiles, panels = ceil_div(height, ROWS), ceil_div(columns, PANEL)

    def cost(parts: tuple[int, int]) -> float:
        high = min(ceil_div(tiles, parts[0]) * ROWS, height)
        wide = min(ceil_div(panels, parts[1]) * PANEL, columns)
        each = 2 * high * wide / _FLOPS_PER_BYTE + 2 * (high + wide)
        return each * (ceil_div(matrices * parts[0] * parts[1], thread_count()) + _IMBALANCE)

    room = ceil_div(most, matrices)
    choices = [
        (down, across)
        for across in range(1, min(panels, room) + 1)
        for down in range(1, min(tiles, room // across) + 1)
    ]
    down, across = min(choices, key=cost)
    return min(most, matrices * down * across), down, across
