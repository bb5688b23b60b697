"""Runs a whole model on a place as a user does, and holds it to that place's results op by op.

A compiler may round otherwise than the kernels that it replaces. So the limit is how far the
results move when every op's inputs and outputs get random errors of a few roundings.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from placeops.opdefs.casekit import summation_growth
from placeops.registry import Array, TensorMeta, compute_dtype, float_info, is_inexact, rounded
from placeops.registry.internal import Observer, cached_property, observe

from ..cases.model_calls import ModelCalls
from ..compare import Deviation, worst_deviation
from ..oracle.limits import ROUNDINGS
from ..samples import Sample, widen
from .fault import Fault, reporting
from .memory import same_bits
from .replays import REPLAY, Outputs, on_host, repeated_calls

_VALUES, _CALLS, _NOISY_RUNS = 3, 9, 3
_HEADROOM = 4
"""How much further than the noisy runs another sound order of operations may move a result."""


class _OpByOp:
    """A model's results for some inputs, from one call of a kernel at a time."""

    def __init__(
        self, model: ModelCalls, inputs: Mapping[str, Array], announce: Callable[[str], None]
    ) -> None:
        self._model, self.inputs, self._announce = model, inputs, announce
        self.outputs = self._run(lambda sample: on_host(sample.run(place=model.place)))

    def _run(self, run: Callable[[Sample], Outputs]) -> Outputs:
        def announced(sample: Sample) -> Outputs:
            self._announce("running the model op by op")
            return run(sample)

        with observe(Observer()):  # so that no composite is fused
            return self._model.outputs(self.inputs, announced)

    @cached_property
    def _limits(self) -> Outputs:
        rng, plain = np.random.default_rng(0), self._run(Sample.run)

        def noisy(sample: Sample) -> Outputs:
            inputs = {name: _with_noise(x, 1, rng) for name, x in sample.inputs.items()}
            terms = max((x.size for x in inputs.values()), default=1)
            outputs = replace(sample, inputs=inputs).run()
            return {name: _with_noise(x, terms, rng) for name, x in outputs.items()}

        spreads = {name: np.zeros(x.shape) for name, x in plain.items()}
        for _ in range(_NOISY_RUNS):
            for name, x in self._run(noisy).items():
                moved = np.abs(1.0 * widen(x) - widen(plain[name]))
                spreads[name] = np.maximum(spreads[name], np.where(np.isfinite(moved), moved, 0))
        return {name: _limit(spreads[name], x) for name, x in plain.items()}

    def deviations(self, outputs: Outputs) -> Iterator[Deviation]:
        for name, expected in self.outputs.items():
            if (given := TensorMeta.of(outputs[name])) != TensorMeta.of(expected):
                raise Fault(REPLAY, f"{name} is {given}, expected {TensorMeta.of(expected)}")
            if not same_bits(outputs[name], expected):
                with np.errstate(all="ignore"):
                    limit = self._limits[name]
                actual = widen(outputs[name])
                yield worst_deviation(name, actual, widen(expected), limit, expected.dtype)


def _with_noise(x: Array, terms: int, rng: np.random.Generator) -> Array:
    """The array with rounding errors, as if its elements were sums of `terms` terms in all."""
    if x is None or not x.size or not is_inexact(x.dtype):
        return x
    stored, working = (float(float_info(each).eps) for each in (x.dtype, compute_dtype(x.dtype)))
    wide, length = widen(x), max(terms // x.size, 1)
    growth = max(1, summation_growth(length, length))
    noise = max(stored / 2, ROUNDINGS * working * growth) * rng.standard_normal(x.shape)
    moved = rounded(wide * (1 + noise), x.dtype)
    # A whole number is a count, a mask or an index, and exact. In 16 bits, one may be so by chance.
    is_whole = wide == np.round(wide)
    is_exact = is_whole.all() if x.itemsize == 2 else is_whole
    return np.where(is_exact | ~np.isfinite(moved), x, moved)


def _limit(spread: Array, values: Array) -> Array:
    if not is_inexact(values.dtype):
        return spread
    # An element that relu has cut off, or that chance left alone, gets the typical spread.
    typical = np.median(spread[spread > 0]) if spread.any() else 0
    rounding = float(float_info(values.dtype).eps) * np.abs(widen(values))
    return _HEADROOM * (spread + typical + rounding) + np.finfo(compute_dtype(values.dtype)).tiny


def _baselines(model: ModelCalls, announce: Callable[[str], None]) -> Iterator[_OpByOp]:
    """The results for the given inputs, and for others of the same shapes."""
    with reporting("exception", "running the model op by op: "):
        given = _OpByOp(model, model.inputs, announce)
    yield given
    for seed in range(1, _VALUES):
        for integers in (True, False):  # shuffled indices may be out of range
            with contextlib.suppress(Exception):
                yield _OpByOp(model, model.other_inputs(seed, integers=integers), announce)
                break


def run_whole_model(model: ModelCalls, announce: Callable[[str], None]) -> float:
    """Returns the worst error over its limit, or raises the first Fault."""
    baselines, ratio = list(_baselines(model, announce)), 0.0
    order = [baselines[number % len(baselines)] for number in range(_CALLS)]
    calls = repeated_calls("the model", model.run, model.place, [x.inputs for x in order], announce)
    for baseline, (step, outputs) in zip(order, calls, strict=True):
        for worst in baseline.deviations(outputs):
            if worst.ratio > 1:
                raise Fault(REPLAY, f"{step}, against its ops run one by one: {worst}", worst)
            ratio = max(ratio, worst.ratio)
    return ratio
