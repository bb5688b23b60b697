"""Runs a whole model on a place as a user does, and holds each output to its baseline."""

import contextlib
import copy
import functools
import gc
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from placeops.models.graph import text
from placeops.program.replay import compiler
from placeops.program.symbolic_replay import CALLS_BEFORE_COMPILING
from placeops.registry import Array, TensorMeta, is_inexact, is_integral, listed
from placeops.registry.internal import HOST, Inferred, cached_property, shortest_name

from ..cases.derived import Skipped
from ..live import DivergenceError, shadow
from ..oracle.unfolding import Arrays
from ..reports.model_verdict import CallError, ModelVerdict, OutputError
from ..trials.fault import Fault, reporting
from ..trials.replays import REPLAY, repeated_calls
from . import walks
from .baseline import Baseline, Judgement
from .calls import ModelCalls
from .distance import Distance, distance
from .inputs import other_shapes, other_values
from .partial import PartialCompiler

FIRST, LATER, SECOND_SHAPE = "first call", "later calls", "second shape"
RANGE = "range"
MOST_LOST = 0.1
"""An output of which a sound device loses more is of no use, and hides any fault."""
_CALLS = 9
_NEGLIGIBLE = 1e-12
_NEW_FAULT = 10
"""After a wrong first call, a later one must be this much worse to have a fault of its own."""


class _Call(NamedTuple):
    group: str
    baseline: Baseline


class Probe(NamedTuple):
    """The outcome of a run in which only some steps are compiled."""

    fails: bool
    steps: list[tuple[str, str]]
    """Each step that `compile_program` was offered, and its node in the file."""


class ModelTrial:
    def __init__(self, model: ModelCalls, announce: Callable[[str], None]) -> None:
        self._model, self._announce = model, announce
        self._worst: dict[tuple[str, str], Judgement] = {}
        self._failed_at: int | None = None
        self._unfit: set[str] = set()
        """The outputs that no device could get right in this precision."""

    @cached_property
    def _given(self) -> Baseline:
        with reporting("exception", "running the model in float64: "):
            return Baseline(self._model, self._model.inputs, self._model.program, self._announce)

    def _first_valid(self, guesses: Iterable[Arrays]) -> Iterator[Baseline]:
        """The baseline of the first guess that the model takes, and the place has kernels for."""
        model = self._model
        for inputs in guesses:
            with contextlib.suppress(Exception):
                if not model.needs(program := model.program_for(inputs)):
                    return iter([Baseline(model, inputs, program, self._announce)])
        return iter(())

    def _with_other_values(self, first: Baseline, count: int) -> list[Baseline]:
        guesses = (other_values(self._model, first.inputs, seed + 1) for seed in range(count))
        return [first, *itertools.chain.from_iterable(map(self._first_valid, guesses))]

    @cached_property
    def _calls(self) -> list[_Call]:
        """A second shape is compiled only once it is frequent. The first one then comes back."""

        def turns(group: str, baselines: Sequence[Baseline], count: int) -> list[_Call]:
            return [_Call(group, baselines[k % len(baselines)]) for k in range(count)]

        same = self._with_other_values(self._given, 2)
        calls = [_Call(FIRST, self._given), *turns(LATER, same, _CALLS)[1:]]
        for second in self._first_valid(other_shapes(self._model)):
            count = CALLS_BEFORE_COMPILING + 4
            calls += turns(SECOND_SHAPE, self._with_other_values(second, 1), count)
            calls += turns(LATER, same, 2)
        return calls

    def run(self) -> float:
        """Returns the worst error over its limit, or raises a Fault."""
        if faults := dict(self._faults(self._calls)):
            self._failed_at = next((number for number in faults if number > 1), 1)
            first, *later = faults.values()
            message = "\n  ".join([str(first), *(f"And {each}" for each in later)])
            raise Fault(first.check, message) from faults[max(faults)].__cause__
        if not any(each.is_comparable for each in self._given.outputs):
            raise Skipped("the model's outputs have no finite value for these inputs")
        self._check_passes()
        return max(each.ratio for each in self._worst.values())

    def _check_passes(self) -> None:
        """The sound device runs what the passes made, so it would share an error of theirs."""
        model, given = self._model, self._given.outputs
        results = {each.name: x for each, x in zip(given, self._unrounded, strict=True)}
        if all(each.judge(results[each.name]).device.error < _NEGLIGIBLE for each in given):
            return
        plain = Baseline(model, model.inputs, model.without_passes(model.inputs), self._announce)
        if (worst := max(plain.judge(results), key=lambda each: each.ratio)).ratio > 1:
            found = _finding(plain, results, worst)
            raise Fault("passes", f"after placeops' own passes, even in float64, {found}")

    def _faults(self, calls: Sequence[_Call]) -> Iterator[tuple[int, Fault]]:
        """Yields the fault of call 1, and the first new one of a later call, with their numbers."""
        fresh = copy.copy(self._model.model)  # which has traced and compiled nothing
        place, fallback = self._model.place, self._model.fallback
        run = functools.partial(fresh.run, place=place, fallback=fallback, seed=0)
        bar = 1.0
        inputs = [each.baseline.inputs for each in calls]
        results = repeated_calls("the model", run, str(place), inputs, self._announce)
        for number, call in enumerate(calls, 1):
            try:
                step, outputs = next(results)
                worst = self._judge(call, step, outputs)
            except Fault as fault:
                yield number, fault
                return
            if worst.ratio > bar:
                where = f", at {_shapes(call.baseline)}" if call.group == SECOND_SHAPE else ""
                message = f"{step}{where}: {_finding(call.baseline, outputs, worst)}"
                yield number, Fault("values" if number == 1 else REPLAY, message)
                # The other calls still fill in the verdict.
                bar = _NEW_FAULT * worst.ratio if number == 1 else math.inf
            elif number == 1:
                yield from ((1, fault) for fault in [*self._out_of_range(outputs)][:1])

    def _judge(self, call: _Call, step: str, outputs: Arrays) -> Judgement:
        for each in call.baseline.outputs:
            given, expected = TensorMeta.of(outputs[each.name]), (each.exact.shape, each.dtype)
            if given != TensorMeta(*expected):
                problem = f"{text(each.name)} is {given}, expected {TensorMeta(*expected)}"
                raise Fault("shape", f"{step}: {problem}")
        judgements = call.baseline.judge(outputs)
        for found in judgements:
            if found.ratio > self._worst.setdefault((found.name, call.group), found).ratio:
                self._worst[found.name, call.group] = found
        return max(judgements, key=lambda each: each.ratio)

    def _out_of_range(self, outputs: Arrays) -> Iterator[Fault]:
        """The device is not to blame, but the user's own inputs give no useful result."""
        for each in self._given.outputs:
            lost = each.lost(outputs[each.name])
            if count := np.count_nonzero(lost & np.isfinite(each.exact)):
                found = f"{count} of {lost.size} elements of {text(each.name)} are NaN or infinite"
            elif is_inexact(each.dtype) and each.sound.error > MOST_LOST:
                found = f"{text(each.name)} has an error of {each.sound.error:.2g}"
            else:
                continue
            self._unfit.add(each.name)
            yield Fault(
                RANGE, f"{found}, as on a sound device: the model's values do not fit its precision"
            )

    def failed_at(self) -> int | None:
        """The first later call that had a fault of its own in `run`, or else 1 if that failed."""
        return self._failed_at

    def probe(self, count: int, calls: int | None) -> Probe:
        """Makes the first `calls` of `run`, with only the first `count` steps compiled."""
        if not count:  # a fault's traceback keeps the last run's weights on the place
            gc.collect()
        with compiler.bind(partial := PartialCompiler(count)):
            fails = any(number > 1 for number, _ in self._faults(self._calls[:calls]))
        return Probe(fails, partial.steps)

    def diverging_call(self, number: int) -> str:
        """Words on the op that is furthest off for the inputs of this call, if one is wrong."""
        if (baseline := self._calls[number - 1].baseline) is self._given:
            return ""  # whose ops have been checked
        walk, run = walks.Walk(baseline.program, baseline.inputs.values()), self._model.on_place()
        found = [(-1.0, "")]

        def judged(call: Inferred, inputs: Arrays) -> Arrays:
            try:
                with shadow():
                    return run(call, inputs)
            except DivergenceError as error:
                node = baseline.program.instructions[walk.position].source
                details = " ".join(str(error).splitlines()[1:])
                words = f"On those inputs, {error.sample.op.name} is wrong in {node}. {details}"
            made, exact = run(call, inputs), walks.exact(call, inputs)
            found.append(
                (max(distance(x, exact[k], x.dtype).error for k, x in made.items()), words)
            )
            return walks.on(HOST)(call, inputs)  # so that one error does not cause the next

        walk.finish(walks.announced(judged, self._announce, "running the model op by op"))
        return max(found, key=lambda each: each[0])[1]

    def passes_op_by_op(self) -> bool:
        """Whether the given inputs get right outputs from the place's kernels, one at a time."""
        model = self._model
        run = walks.announced(model.on_place(), self._announce, "running it op by op")
        outputs = walks.Walk(model.program, model.inputs.values()).finish(run)
        judgements = self._given.judge(dict(zip(model.model.outputs, outputs, strict=True)))
        return all(each.ratio <= 1 for each in judgements)

    def effect(self, number: int) -> float:
        """The outputs' largest error if the place makes this call, and all others are exact."""
        walk = walks.Walk(self._model.program, self._model.inputs.values())
        exact = walks.announced(walks.exact, self._announce, "running the model in float64")
        walk.until(number, exact)
        walk.step(self._model.on_place())
        triples = zip(walk.finish(exact), self._unrounded, self._given.outputs, strict=True)
        return max(distance(x, y, output.dtype).error for x, y, output in triples)

    @cached_property
    def _unrounded(self) -> list[Array]:
        """The outputs of the place's Program in float64. Its weights may have been rounded."""
        walk = walks.Walk(self._model.program, self._model.inputs.values())
        return walk.finish(walks.announced(walks.exact, self._announce, "running it in float64"))

    def verdict(self) -> ModelVerdict:
        """What `run` measured."""
        order = {name: k for k, name in enumerate(self._model.model.outputs)}
        worst = sorted(self._worst.items(), key=lambda each: order[each[0][0]])
        rows = []
        for (name, group), x in worst:
            own, sound = (Distance(math.inf),) * 2 if x.overflows else (x.device, x.sound)
            passed = x.ratio <= 1 and not (group == FIRST and name in self._unfit)
            errors = own.error, own.cosine, sound.error, sound.cosine, x.limit.error
            rows.append(OutputError(name, group, *errors, passed))
        second = next((x.baseline for x in self._calls if x.group == SECOND_SHAPE), None)
        return ModelVerdict(_shapes(self._given), _shapes(second) if second else "", rows)

    def unchecked(self) -> list[str]:
        gaps = []
        if not any(each.group == SECOND_SHAPE for each in self._calls):
            is_open = next(other_shapes(self._model), None) is not None
            why = "it took none that was tried" if is_open else "its shapes are fixed"
            gaps.append(f"the model at a second shape: {why}")
        if len({each.baseline for each in self._calls if each.group != SECOND_SHAPE}) == 1:
            gaps.append("the model on other values: it took none that were tried")
        integers = [x for x in self._model.inputs.values() if is_integral(x.dtype) and x.size]
        if integers and all(x.min() >= 0 and x.max() <= 1 for x in integers):
            gaps.append("real indices: the model's integer inputs hold only 0 and 1")
        for each in self._given.outputs:
            if each.exact.size and not each.is_comparable:
                gaps.append(f"the output {text(each.name)}: it has no finite value")
            elif each.limit.error >= 1:
                gaps.append(f"the output {text(each.name)}: a sound device may lose all of it")
        return gaps

    def along(self) -> list[CallError]:
        """The error after each call, on the given inputs. It ends at a call that raises."""
        model, found = self._model, []
        device = walks.announced(model.on_place(), self._announce, "running it op by op")
        runs = walks.exact, walks.sound(model.place), device
        lanes = [(walks.Walk(model.program, model.inputs.values()), run) for run in runs]
        with contextlib.suppress(Exception):  # which is that call's own failure
            for number, call in enumerate(model.calls):
                exact, sound, own = (walk.step(run)[0] for walk, run in lanes)
                errors = (distance(x, exact, sound.dtype).error for x in (own, sound))
                op = shortest_name(call.op.generic or call.op)
                found.append(CallError(op, model.node(number), *errors))
        return found


def _finding(baseline: Baseline, outputs: Arrays, worst: Judgement) -> str:
    output = next(each for each in baseline.outputs if each.name == worst.name)
    device, sound, limit = worst.device, worst.sound, worst.limit
    if device.error == math.inf:
        found = "and float64 disagree on what is finite"
    elif not is_inexact(output.dtype):
        found = f"differs in {device.error:.2%} of its elements, and may in {limit.error:.2%}"
    else:
        k, measure = (0, "an error") if device.error > limit.error else (1, "a largest error")
        found = (
            f"has {measure} of {device[k]:.2g}, where a sound device has {sound[k]:.2g} "
            f"and the limit is {limit[k]:.2g}"
        )
    return f"{text(worst.name)} {found}\n  {output.worst_element(outputs[worst.name])}"


def _shapes(baseline: Baseline) -> str:
    return listed(f"{text(name)} {list(x.shape)}" for name, x in baseline.inputs.items())
