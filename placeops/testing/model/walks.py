"""Runs a Program one call at a time, with its values on the host, as different devices would.

A walk holds only the values that are still needed, and gives a weight's pages back after its call.
So its memory does not grow with the model's depth.
"""

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from placeops.opdefs.casekit import summation_growth
from placeops.program import Liveness, Program, page_out
from placeops.registry import (
    Array,
    DType,
    Place,
    Trait,
    compute_dtype,
    float_info,
    is_inexact,
    rounded,
    to_numpy,
)
from placeops.registry.internal import Inferred, Observer, observe

from ..compare import STRICT, Expectation
from ..oracle.inherited import sound_outputs
from ..oracle.limits import ROUNDINGS
from ..oracle.unfolding import Arrays, evaluate, kernels_under
from ..samples import Sample, widen

Run: TypeAlias = Callable[[Inferred, Arrays], Arrays]
"""Makes one call, from its inputs by name."""

_FLIPPED = 0.75
"""The share of the codes next to a tie that a careless device rounds the other way."""
_DECLARED_GAIN = 2
"""`sound_outputs` uses half of a declared error as a bias, and a device may use all of it."""


class Walk:
    def __init__(self, program: Program, inputs: Iterable[Array]) -> None:
        self._program, self.position = program, 0
        self._values: dict[int | None, Array] = dict(program.constants.items())
        for value, x in zip(program.inputs, inputs, strict=True):  # int64 may have been narrowed
            self._values[value] = x.astype(program.metas[value].dtype, copy=False)
        self._dead = Liveness(program.instructions, program.outputs).dead()

    def next_call(self) -> tuple[Inferred, Arrays]:
        each, metas = self._program.instructions[self.position], self._program.metas
        inputs = {
            name: np.zeros(metas[x].shape, metas[x].dtype)
            if name in each.op.shape_only
            else self._values[x]
            for name, x in zip(each.op.input_names, each.inputs, strict=True)
            if x is not None
        }
        return self._program.call_of(each), inputs

    def step(self, run: Run) -> list[Array]:
        """Makes the next call, and returns those of its outputs that are wanted."""
        each, (call, inputs) = self._program.instructions[self.position], self.next_call()
        with np.errstate(all="ignore"):
            results = run(call, inputs)
        pairs = zip(each.outputs, each.op.output_names, strict=True)
        made = {x: results[name] for x, name in pairs if x is not None}
        self._values |= made.items()
        for x in inputs.values():
            page_out(x)
        for value in self._dead[self.position]:
            self._values.pop(value, None)
        self.position += 1
        return list(made.values())

    def until(self, position: int, run: Run) -> None:
        while self.position < position:
            self.step(run)

    def finish(self, run: Run) -> list[Array]:
        """Makes the remaining calls, and returns the Program's outputs."""
        self.until(len(self._program.instructions), run)
        return [to_numpy(self._values[x]) for x in self._program.outputs]


def sample_of(call: Inferred, inputs: Arrays) -> Sample:
    """The call with each input in its own dtype, where a walk may have it in float64."""
    metas = zip(call.op.input_names, call.inputs, strict=True)
    given = {name: _stored(inputs[name], meta.dtype) for name, meta in metas if meta}
    return Sample(call.op, given, call.attrs)


def _stored(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else rounded(x, dtype)


def announced(run: Run, announce: Callable[[str], None], step: str) -> Run:
    """A timeout is for one call, so each one says that the process is alive."""

    def announcing(call: Inferred, inputs: Arrays) -> Arrays:
        announce(step)
        return run(call, inputs)

    return announcing


exact: Run = evaluate
"""float64, with nothing rounded."""


def on(place: Place, fallback: str | None = None) -> Run:
    """The place's own kernels, with no composite fused."""

    def run(call: Inferred, inputs: Arrays) -> Arrays:
        with observe(Observer()):
            made = sample_of(call, inputs).run(place=place, fallback=fallback)
        return {name: x.copy() for name, x in made.items() if x is not None}

    return run


def sound(place: Place, seed: int = 0, truncates: bool = False) -> Run:
    """A device that rounds each result once, and has the errors that the place declares."""

    def run(call: Inferred, inputs: Arrays) -> Arrays:
        # One seed for all calls, since a table's bias has the same sign in every layer.
        rng = np.random.default_rng(seed)
        return sound_outputs(sample_of(call, inputs), place, rng, truncates)

    return run


def careless(place: Place, seed: int) -> Run:
    """The worst device that is still sound: it rounds often, and sums one term at a time."""
    rng, declared = np.random.default_rng(seed), sound(place, seed, truncates=True)

    def run(call: Inferred, inputs: Arrays) -> Arrays:
        results, growth = evaluate(call, inputs), _growth(call)
        is_lossy = any(each.is_lossy for each in kernels_under(call, place))
        lossy = declared(call, inputs) if is_lossy else {}
        for name, meta in zip(call.op.output_names, call.outputs, strict=True):
            if meta and name in call.op.accuracy.interval:  # most near ties go the other way
                x = widen(lossy[name]) if lossy else results[name]
                low, high = Expectation(sample_of(call, inputs)).limits.interval(name, STRICT)
                is_flipped = (low != high) & (rng.random(x.shape) < _FLIPPED)
                results[name] = rounded(
                    np.where(is_flipped, np.where(x == low, high, low), x), meta.dtype
                )
            elif meta and is_inexact(meta.dtype):
                x = results[name]
                nearest = widen(rounded(x, meta.dtype))
                # What fits its dtype was moved, selected or counted, and no device rounds it.
                moved = np.where(nearest == x, x, with_noise(x, meta.dtype, rng, growth))
                if lossy:
                    moved = moved + _DECLARED_GAIN * (widen(lossy[name]) - nearest)
                moved = rounded(moved, meta.dtype)
                plain = lossy[name] if lossy else rounded(x, meta.dtype)
                results[name] = np.where(np.isfinite(moved), moved, plain)
        return results

    return run


def with_noise(x: Array, dtype: DType, rng: np.random.Generator, growth: float = 1) -> Array:
    """Adds the error of storing in `dtype`, or that of the arithmetic behind it if that is more."""
    stored, working = (float(float_info(each).eps) for each in (dtype, compute_dtype(dtype)))
    deviation = max(stored, ROUNDINGS * working * growth) / 2
    return x * (1 + deviation * rng.standard_normal(x.shape))


def _growth(call: Inferred) -> float:
    """The error growth of the longest sum that the call may take."""
    inputs = sorted(filter(None, call.inputs), key=lambda each: -each.size)
    if Trait.ELEMENTWISE in call.op.traits or not inputs:
        return 1
    size = max(1, *(x.size for x in call.outputs if x))
    terms = max(1, *inputs[0].shape, inputs[0].size // size)
    if len(inputs) > 1:  # a product of [m, k] and [k, n] gives k
        terms = max(terms, math.isqrt(inputs[0].size * inputs[1].size // size))
    return max(1, summation_growth(terms))
