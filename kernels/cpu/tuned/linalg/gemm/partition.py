"""Cuts a batch of products into tasks. No sum is cut, so the results do not depend on it."""

import math

from placeops.kernels.common import ceil_div

from ....threads import task_count, thread_count
from .microkernel import PANEL, ROWS

_FLOPS_PER_BYTE = 6
"""The microkernel does this many operations in the time that streaming a byte takes."""
_IMBALANCE = 0.2
"""The share of one task for which the other threads are expected to wait at the end."""


def tasks_for(flops: int, elements: int) -> int:
    return task_count(flops // _FLOPS_PER_BYTE + 8 * elements)


def _cuts(size: int, unit: int, most: int) -> list[tuple[int, int]]:
    """Each number of parts up to `most` that makes the largest part smaller, with that size."""
    units, cuts = ceil_div(size, unit), [(1, size)]
    for parts in range(2, min(units, most) + 1):
        if (largest := ceil_div(units, parts) * unit) < cuts[-1][1]:
            cuts.append((parts, largest))
    return cuts


def partition(matrices: int, height: int, columns: int, depth: int) -> tuple[int, int, int]:
    """The tasks, and the parts of each matrix's rows and of its columns.

    Each part of the rows reads B anew, and each part of the columns reads A anew.
    """
    elements = matrices * ((height + columns) * depth + height * columns)
    most = tasks_for(2 * matrices * height * columns * depth, elements)
    room, threads = ceil_div(most, matrices), thread_count()
    if room == 1:
        return most, 1, 1
    heights, best = _cuts(height, ROWS, room), (math.inf, 1, 1)
    for across, wide in _cuts(columns, PANEL, room):
        for down, high in heights:
            if down * across > room:
                break
            each = 2 * high * wide / _FLOPS_PER_BYTE + 2 * (high + wide)
            cost = each * (ceil_div(matrices * down * across, threads) + _IMBALANCE)
            if cost < best[0]:
                best = cost, down, across
    _, down, across = best
    return min(most, matrices * down * across), down, across
