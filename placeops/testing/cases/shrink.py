"""Cuts a failing call down to a small one that fails the same check."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from placeops.registry import Array, Shape

from ..samples import Sample, gradient_sample
from .resize import Link, Resizer

_MOST_TRIALS = 120
_MOST_ELEMENTS = 2**23
"""In all trials together, so that a large failure does not take minutes."""


def shrink(sample: Sample, still_fails: Callable[[Sample], bool]) -> Sample:
    """One size at a time, the largest first, by bisection."""
    resizer = Resizer(sample.origin or sample)
    search = _Search(resizer, still_fails, sample, {link: link.size for link in resizer.links})
    before = None
    while before is not search.sample:
        before = search.sample
        for link in sorted(search.lengths, key=lambda each: -search.lengths[each]):
            passing, steps = 0, 1
            while passing + 1 < (failing := search.lengths[link] // link.step):
                passing = passing if search.shorten(link, steps * link.step) else steps
                failing = search.lengths[link] // link.step
                steps = min(4 * passing, (passing + failing) // 2)
    return search.sample


@dataclass
class _Search:
    resizer: Resizer
    still_fails: Callable[[Sample], bool]
    sample: Sample
    lengths: dict[Link, int]
    trials: int = 0
    elements: float = 0

    def shorten(self, link: Link, length: int) -> bool:
        """Keep the first or the last part of an axis, if that still fails."""
        lengths = self.lengths | {link: length}
        for from_end in (False, True) if self.resizer.call(lengths) else ():
            if self.trials >= _MOST_TRIALS or self.elements > _MOST_ELEMENTS:
                break
            self.trials += 1
            self.elements += self.resizer.elements(lengths)
            try:
                smaller = self._cut(lengths, functools.partial(_part, from_end=from_end))
                if self.still_fails(smaller):
                    self.sample, self.lengths = smaller, lengths
                    return True
            except Exception:  # the reference does not take it
                continue
        return False

    def _cut(self, lengths: dict[Link, int], part: Callable[[Array, Shape], Array]) -> Sample:
        sample = self.sample
        forward = self.resizer.resized(sample.origin or sample, lengths, part)
        if sample.origin is None:
            return forward
        cotangents = {
            f"{name}_grad": part(sample.inputs[f"{name}_grad"], meta.shape)
            for name, meta in forward.infer().items()
            if meta is not None and f"{name}_grad" in sample.inputs
        }
        return gradient_sample(sample.op, forward, cotangents)


def _part(array: Array, shape: Shape, *, from_end: bool) -> Array:
    pairs = zip(array.shape, shape, strict=True)
    return array[
        (
            *(slice(old - new if from_end else 0, None if from_end else new) for old, new in pairs),
            ...,
        )
    ].copy()
