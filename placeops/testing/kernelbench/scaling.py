"""Searches for sizes at which the reference is small and quick.

Real problems have inputs of gigabytes. So the largest size is halved, again and again, for as long
as the reference still runs and is too large.
"""

from typing import Any

from .cost import MOST_TRIED, Cost, measure
from .files import File
from .sizes import Knob, Resize, Sizes, smaller_values


class Scaler:
    def __init__(self, file: File, kept: set[int]) -> None:
        self._file, self._kept = file, kept
        finder = Resize({})
        finder.apply(file.body)
        self.labels, self.full = finder.labels, {knob: knob.value for knob in finder.labels}
        self._costs: dict[tuple[Any, ...], Cost] = {}

    def cost(self, sizes: Sizes, on_values: bool = False) -> Cost:
        if (key := (on_values, *sizes.values())) not in self._costs:
            self._costs[key] = measure(self._file, sizes, on_values)
        return self._costs[key]

    def _step(self, knob: Knob, sizes: Sizes, free: list[Knob], on_values: bool) -> Sizes | None:
        """The sizes with this one about halved, if that runs and is cheaper."""
        old = self.cost(sizes, on_values)
        alone = [{knob: value} for value in smaller_values(knob, sizes)]
        # Some sizes are tied, as features are to their groups.
        others = [x for x in free if x != knob and sizes[x] >= 2 * x.least]
        pairs = [{knob: sizes[knob] // 2, x: sizes[x] // 2} for x in others]
        for change in alone + pairs if sizes[knob] >= 2 * knob.least else ():
            if (new := self.cost(sizes | change, on_values)).is_sound_after(old, self._kept):
                return sizes | change if new.improves_on(old) else None
        return None

    def _descend(self, sizes: Sizes, frozen: Knob | None, on_values: bool) -> Sizes:
        free = [x for x in sizes if x != frozen and x.value not in self._kept]
        useful = list(free)
        while useful and ((cost := self.cost(sizes, on_values)).oversized or cost.is_slow):
            knob = max(useful, key=lambda x: sizes[x] * (16 if x.is_batch else 1))
            if smaller := self._step(knob, sizes, free, on_values):
                sizes = smaller
            else:
                useful.remove(knob)
        return sizes

    def _search(self, frozen: Knob | None) -> tuple[Sizes, bool]:
        """Small sizes, and whether the reference seems to take them."""
        sizes = self._descend(self.full, frozen, on_values=False)
        if sizes == self.full or self.cost(sizes).largest > MOST_TRIED:
            return sizes, self.cost(sizes).has_run or sizes == self.full
        if not self.cost(sizes).has_run:  # as when a shape depends on values
            sizes = self._descend(sizes, frozen, on_values=True)
        return sizes, self.cost(sizes, on_values=True).has_run

    def choose(self) -> Sizes:
        """Only values show some limits, such as an index's. Then each size in turn is kept."""
        first, works = self._search(None)
        changed = [] if works else [x for x in first if first[x] != x.value]
        return next((sizes for sizes, works in map(self._search, changed) if works), first)

    def describe(self, sizes: Sizes) -> str:
        return ", ".join(
            f"{'='.join([*filter(None, self.labels[knob]), str(knob.value)])} was run as {size}"
            for knob, size in sizes.items()
            if size != knob.value
        )
