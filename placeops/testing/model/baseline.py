"""What a model should give for one set of inputs, and how far a device may be from that."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from placeops.models.graph import text
from placeops.program import Program
from placeops.registry import Array, DType, compute_dtype, float_info, is_inexact, rounded

from ..oracle.unfolding import Arrays
from ..samples import widen
from . import walks
from .calls import ModelCalls
from .distance import Distance, disagrees, distance

HEADROOM = 2
"""How much further than the careless runs a device may be."""
_MOST_RUNS = 8


class Judgement(NamedTuple):
    """One output of one call of the model."""

    name: str
    device: Distance
    sound: Distance
    limit: Distance
    overflows: bool
    """Whether some elements overflow here as on a sound device. The distances leave those out."""

    @property
    def ratio(self) -> float:
        """Error over limit. Above 1 is a failure."""
        pairs = zip(self.device[:2], self.limit[:2], strict=True)
        return max(x and (x / limit if limit else math.inf) for x, limit in pairs)


class Output:
    """One output in float64, and what the simulated devices made of it."""

    def __init__(self, name: str, exact: Array, sound: Array) -> None:
        self.name, self.exact = name, exact
        self.dtype: DType = sound.dtype
        self.overflows = disagrees(sound, exact, self.dtype)
        """The elements that are beyond the range of the model's dtypes, somewhere on their way."""
        self.sound = distance(sound, exact, self.dtype, self.overflows)
        self._open, self._worst = self.overflows, Distance(0)
        self._flipped: Array = np.False_
        self.allow(sound)

    def allow(self, x: Array) -> None:
        """Widens the limit to cover a result that a sound device may give."""
        if is_inexact(self.dtype):
            self._open = self._open | disagrees(x, self.exact, self.dtype)
            found = distance(x, self.exact, self.dtype, self._open)
            self._worst = Distance(*map(max, self._worst[:2], found[:2]))
        else:  # each run settles only some near ties the other way
            self._flipped = self._flipped | (x != self.exact)
            self._worst = Distance(np.count_nonzero(self._flipped) / max(x.size, 1))

    @property
    def limit(self) -> Distance:
        error, largest = (HEADROOM * x for x in self._worst[:2])
        if not is_inexact(self.dtype):
            return Distance(error)
        # Devices may flush numbers below the smallest normal of their arithmetic to zero.
        sizes, tiny = np.abs(self.exact), float(np.finfo(compute_dtype(self.dtype)).tiny)
        flushed = np.where(sizes < tiny, 0, self.exact)
        lost, eps = distance(flushed, self.exact, self.dtype), float(float_info(self.dtype).eps)
        return Distance(error + lost.error + eps, largest + lost.largest + eps)

    @property
    def is_comparable(self) -> bool:
        return bool((np.isfinite(self.exact) & ~self._open).any())

    def judge(self, x: Array) -> Judgement:
        found = distance(x, self.exact, self.dtype, self._open)
        return Judgement(self.name, found, self.sound, self.limit, bool(self.lost(x).any()))

    def lost(self, x: Array) -> Array:
        """The elements of a result that overflow, as they do on a sound device."""
        return self.overflows & disagrees(x, self.exact, self.dtype)

    def worst_element(self, x: Array) -> str:
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(np.abs(1.0 * widen(x) - self.exact), nan=0, posinf=0)
        errors = np.where(disagrees(x, self.exact, self.dtype), np.inf, errors) * ~self._open
        index = tuple(map(int, np.unravel_index(np.nan_to_num(errors).argmax(), x.shape)))
        given, expected = widen(x)[index].item(), self.exact[index].item()
        return f"{text(self.name)}{list(index)} is {given:.9g}, expected {expected:.9g}"


class Baseline:
    """The exact outputs are those of the file's own Program, before any pass."""

    def __init__(
        self, model: ModelCalls, inputs: Arrays, program: Program, announce: Callable[[str], None]
    ) -> None:
        """`program` is what the sound and the careless device run."""
        self.inputs, self._place, self._announce = inputs, model.place, announce
        self.program, self._runs = program, 0
        exact = walks.Walk(model.as_in_file(inputs), inputs.values())
        sound = walks.Walk(self.program, inputs.values())
        results = self._finish(exact, walks.exact), self._finish(sound, walks.sound(self._place))
        names = model.model.outputs
        self.outputs = [Output(*each) for each in zip(names, *results, strict=True)]

    def _finish(self, walk: walks.Walk, run: walks.Run) -> list[Array]:
        return walk.finish(walks.announced(run, self._announce, "running the model in float64"))

    def _run_carelessly(self) -> None:
        self._runs += 1
        rng = np.random.default_rng([self._runs, 0])
        walk = walks.Walk(self.program, (_moved(x, rng) for x in self.inputs.values()))
        results = self._finish(walk, walks.careless(self._place, self._runs))
        for output, x in zip(self.outputs, results, strict=True):
            output.allow(x)

    def judge(self, results: Arrays) -> list[Judgement]:
        """One careless run may be lucky, so there are more before an output fails."""
        if not self._runs:
            self._run_carelessly()
        while True:
            found = [each.judge(results[each.name]) for each in self.outputs]
            if self._runs == _MOST_RUNS or all(each.ratio <= 1 for each in found):
                return found
            self._run_carelessly()


def _moved(x: Array, rng: np.random.Generator) -> Array:
    """An input with the errors of arithmetic on it, which a later difference may magnify."""
    if not is_inexact(x.dtype):
        return x
    wide = widen(x)
    moved = rounded(walks.with_noise(wide, compute_dtype(x.dtype), rng), x.dtype)
    return np.where((wide == np.round(wide)) | ~np.isfinite(moved), x, moved)  # counts and masks
