"""Lays out buffers in one allocation, where those that are never live together share memory."""

from collections.abc import Sequence
from typing import NamedTuple

ALIGNMENT = 256
"""cudaMalloc's alignment. cuBLAS picks its kernel by alignment, so less could change a result."""


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int
    """The step that writes the buffer, and the last one that reads it."""


def plan_arena(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Returns each buffer's offset, and the arena's size.

    The best layout is NP-hard. This is greedy by size: the largest goes first, at the lowest offset
    that is free for all its life.
    """
    offsets = [0] * len(buffers)
    placed: list[tuple[int, int, int, int]] = []
    for number, (nbytes, first, last) in sorted(enumerate(buffers), key=lambda x: -x[1].nbytes):
        size, offset = nbytes + -nbytes % ALIGNMENT, 0
        taken = [
            (start, end) for start, end, born, dies in placed if born <= last and first <= dies
        ]
        for start, end in sorted(taken):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[number] = offset
        placed.append((offset, offset + size, first, last))
    return offsets, max((end for _, end, _, _ in placed), default=0)
