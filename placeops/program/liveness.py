"""When each value of a run of steps is alive, and where it can therefore lie in an arena."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np


class Operands(Protocol):
    """A Step, an Instruction, or anything else that reads and writes numbered values."""

    @property
    def inputs(self) -> Sequence[int | None]: ...

    @property
    def outputs(self) -> Sequence[int | None]: ...


class Liveness:
    """Each value is alive from the first step that touches it to the last. Results never die."""

    def __init__(self, steps: Sequence[Operands], results: Iterable[int | None] = ()) -> None:
        self._count = len(steps)
        self._first: dict[int | None, int] = {}
        self._last: dict[int | None, int] = {}
        for position, step in enumerate(steps):
            for value in (*step.inputs, *step.outputs):
                self._first.setdefault(value, position)
                self._last[value] = position
        self._last |= dict.fromkeys(results, self._count)
        self._last.pop(None, None)

    def outlives(self, value: int | None, position: int) -> bool:
        """Whether a value is still needed after the step at this position."""
        return self._last.get(value, -1) > position

    def dead(self) -> list[list[int]]:
        """For each step, the values that can be freed after it."""
        dead: list[list[int]] = [[] for _ in range(self._count + 1)]
        for value, position in self._last.items():
            assert value is not None
            dead[position].append(value)
        return dead[:-1]

    def plan_arena(
        self, sizes: Mapping[int, int], bases: Mapping[int, int], alignment: int
    ) -> tuple[dict[int, int], int]:
        """Give each value in `sizes` an offset in one block, and return those with its size.

        Values that are never alive together may share bytes. `bases` maps each view to the value
        that owns its memory, which then lives as long. The best layout is NP-hard, so this is
        greedy: the largest value goes first, at the lowest offset that is free for all its life.
        """
        lasts = {value: self._last[value] for value in sizes}
        for view, base in bases.items():
            if base in lasts:
                lasts[base] = max(lasts[base], self._last[view])
        order = sorted(sizes, key=lambda value: -sizes[value])
        first, last, start, stop = np.zeros((4, len(order)), np.int64)
        for k, value in enumerate(order):
            first[k], last[k] = self._first[value], lasts[value]
            size = sizes[value] + -sizes[value] % alignment
            rivals = np.flatnonzero((first[:k] <= last[k]) & (first[k] <= last[:k]))
            rivals = rivals[np.argsort(start[rivals])]
            # Gap j runs from the highest end of the rivals before j to the start of rival j.
            gaps = np.maximum.accumulate(np.append(0, stop[rivals]))
            start[k] = gaps[np.append(gaps[:-1] + size <= start[rivals], True).argmax()]
            stop[k] = start[k] + size
        return dict(zip(order, start.tolist(), strict=True)), int(stop.max(initial=0))
