"""A model's calls as cases, each with the values that reach it when the model runs on cpu."""

import collections
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from placeops.models import Model, load
from placeops.models.inputs import seeded_inputs
from placeops.models.model import calls_on, needs_of
from placeops.program import Liveness
from placeops.registry import Array, Kernel, is_inexact, rounded, to_numpy
from placeops.registry.internal import parse_place, select

from ..samples import Sample, widen

Run: TypeAlias = Callable[[Sample], Mapping[str, Array]]


class ModelCalls:
    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Model,
        inputs: Mapping[str, Any],
        seed: int,
        place: str,
    ) -> None:
        """The calls that `model` makes on `place`. Another process loads it from `path`."""
        self.path, self._model, self.place = os.fspath(path), model, place
        checked = self._model.checked(seeded_inputs(self._model, inputs, {}, seed))
        self.inputs = {name: to_numpy(x) for name, x in checked.items()}
        self._program = program = calls_on(model, self.inputs, parse_place(place))
        self.calls = list(map(program.call_of, program.instructions))
        self._firsts = {x.signature(): k for k, x in reversed(list(enumerate(self.calls)))}
        self._run: Iterator[tuple[int, Sample]] = iter(())
        self._latest: tuple[int, Sample] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (self.path, self.inputs, self.place, self._model.precision)

    def kernels(self, device: str) -> list[Kernel | None]:
        """The kernel that would run each call, or None."""
        found = {k: select(self.calls[k], device, None).kernel for k in self._firsts.values()}
        return [found[self._firsts[call.signature()]] for call in self.calls]

    def lacking(self, device: str) -> list[tuple[str, str]]:
        return needs_of(self._program, device)

    def is_first_of_its_kind(self, number: int) -> bool:
        return bool(self._firsts[self.calls[number].signature()] == number)

    def node(self, number: int) -> str:
        """The node of the model's file that made a call."""
        return str(self._program.instructions[number].source)

    def sample(self, number: int) -> Sample:
        """A call with its real inputs. This runs the model up to that call, so ask in order."""
        if self._latest is None or self._latest[0] > number:
            self._run, self._latest = enumerate(self._walk(self.inputs, Sample.run, {})), None
        while self._latest is None or self._latest[0] < number:
            self._latest = None  # so that an error starts the run again
            self._latest = next(self._run)
        return self._latest[1]

    def _walk(
        self, given: Mapping[str, Array], run: Run, values: dict[int | None, Array]
    ) -> Iterator[Sample]:
        """Yields each call, and then makes it with `run`. The outputs stay in `values`."""
        program = self._program
        values |= dict(program.constants.items())
        values |= dict(zip(program.inputs, given.values(), strict=True))
        liveness = Liveness(program.instructions, program.outputs)
        for each, dead in zip(program.instructions, liveness.dead(), strict=True):
            pairs = zip(each.op.input_names, each.inputs, strict=True)
            inputs = {name: values[x] for name, x in pairs if x is not None}
            yield (sample := Sample(each.op, inputs, each.attrs))
            values |= dict(zip(each.outputs, run(sample).values(), strict=True))
            for value in dead:
                del values[value]

    def outputs(self, inputs: Mapping[str, Array], run: Run) -> dict[str, Array]:
        """The model's outputs, with each of its calls made by `run`."""
        values: dict[int | None, Array] = {}
        collections.deque(self._walk(inputs, run, values), maxlen=0)
        pairs = zip(self._model.outputs, self._program.outputs, strict=True)
        return {name: to_numpy(values[x]) for name, x in pairs}

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The model's outputs on the place, as a user gets them."""
        return self._model.run(inputs, place=self.place)

    def other_inputs(self, seed: int, *, integers: bool) -> dict[str, Array]:
        """Other values for the same Program: shuffled, and for floats scaled down.

        An input that the Program does not read may have decided a shape, so it stays.
        """
        program, rng, inputs = self._program, np.random.default_rng(seed), dict(self.inputs)
        read = {*program.outputs, *(x for each in program.instructions for x in each.reads())}
        for value, (name, x) in zip(program.inputs, self.inputs.items(), strict=True):
            shuffled = rng.permutation(x.ravel()).reshape(x.shape)
            if value in read and is_inexact(x.dtype):
                inputs[name] = rounded(widen(shuffled) * rng.uniform(0.5, 1, x.shape), x.dtype)
            elif value in read and integers:
                if (shuffled == x).all():
                    shuffled = x // 2 if x.any() else rng.integers(2, size=x.shape)
                inputs[name] = rounded(shuffled, x.dtype)
        return inputs


def _loaded(
    path: str, inputs: Mapping[str, Array], place: str, precision: str | None
) -> ModelCalls:
    return ModelCalls(path, load(path, precision=precision), inputs, 0, place)
