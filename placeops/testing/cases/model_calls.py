"""A model's calls as cases, each with the values that reach it when the model runs on cpu."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from placeops.models import Model, load
from placeops.models.inputs import seeded_inputs
from placeops.models.model import needs_of
from placeops.registry import Array, Kernel, run_op, to_numpy
from placeops.registry.internal import select

from ..samples import Sample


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
        self.path, self._model, self._place = os.fspath(path), model, place
        checked = self._model.checked(seeded_inputs(self._model, inputs, {}, seed))
        self._inputs = {name: to_numpy(x) for name, x in checked.items()}
        self._program = program = self._model.program(self._inputs, place=place)
        self.calls = list(map(program.call_of, program.instructions))
        self._firsts = {x.signature(): k for k, x in reversed(list(enumerate(self.calls)))}
        self._run: Iterator[tuple[int, Sample]] = iter(())
        self._latest: tuple[int, Sample] | None = None

    def save_inputs(self, folder: Path) -> list[str]:
        """Saves the inputs, as bytes for bfloat16's sake, and returns `from_files`' arguments."""
        path, arrays = folder / "inputs.npz", self._inputs.values()
        shapes = (np.array(x.shape, np.int64) for x in arrays)
        np.savez(path, *(np.frombuffer(x.tobytes(), np.uint8) for x in arrays), *shapes)
        return [self.path, str(path), self._place]

    @classmethod
    def from_files(cls, path: str, inputs: str, place: str) -> "ModelCalls":
        with np.load(inputs) as stored:
            arrays = [stored[f"arr_{k}"] for k in range(len(stored))]
        model = load(path)
        parts = zip(model.inputs.items(), arrays, arrays[len(model.inputs) :], strict=False)
        given = {name: x.view(meta.dtype).reshape(shape) for (name, meta), x, shape in parts}
        return cls(path, model, given, 0, place)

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
            self._run, self._latest = enumerate(self._samples()), None
        while self._latest is None or self._latest[0] < number:
            self._latest = None  # so that an error starts the run again
            self._latest = next(self._run)
        return self._latest[1]

    def _samples(self) -> Iterator[Sample]:
        program = self._program
        values: dict[int | None, Array] = dict(program.constants.items())
        values |= dict(zip(program.inputs, self._inputs.values(), strict=True))
        last_use = {x: k for k, each in enumerate(program.instructions) for x in each.reads()}
        for position, each in enumerate(program.instructions):
            pairs = zip(each.op.input_names, each.inputs, strict=True)
            inputs = {name: values[x] for name, x in pairs if x is not None}
            yield Sample(each.op, inputs, each.attrs)
            made = each.op.unpack(run_op(each.op, **inputs, **each.attrs)).values()
            values |= dict(zip(each.outputs, made, strict=True))
            for value in {x for x in each.reads() if last_use[x] == position}:
                del values[value]
