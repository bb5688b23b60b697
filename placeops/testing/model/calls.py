"""A model's calls as cases, each with the values that reach it when the model runs on cpu."""

import os
from collections.abc import Mapping
from typing import Any

from placeops.models import Model, load
from placeops.models.graph import text
from placeops.models.inputs import seeded_inputs
from placeops.models.model import calls_on, needs_of
from placeops.program import Program
from placeops.program.editor import builtin_name
from placeops.program.errors import name_sources
from placeops.program.folding import DerivedConstants
from placeops.program.ir import substituted
from placeops.program.passes import with_defaults
from placeops.program.precision import in_mixed_precision
from placeops.program.storage import mapped
from placeops.registry import Array, InvalidArgumentError, Kernel, to_numpy
from placeops.registry.internal import HOST, in_stored_dtype, parse_place, select

from ..samples import Sample
from . import walks


class ModelCalls:
    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Model,
        inputs: Mapping[str, Any],
        seed: int,
        place: str,
        fallback: str | None = None,
    ) -> None:
        """The calls that `model` makes on `place`. Another process loads it from `path`."""
        self.path, self.model, self.place = os.fspath(path), model, parse_place(place)
        self.fallback = fallback
        checked = model.checked(seeded_inputs(model, inputs, {}, seed))
        self.inputs = {name: to_numpy(x) for name, x in checked.items()}
        for name, x in self.inputs.items():  # refuses a value that the place cannot hold
            in_stored_dtype(f"the input {text(name)}", x, self.place.device)
        self.program = program = self.program_for(self.inputs)
        self.calls = list(map(program.call_of, program.instructions))
        self._firsts = {x.signature(): k for k, x in reversed(list(enumerate(self.calls)))}
        self._walk: walks.Walk | None = None
        if any(builtin_name(each) == "require_int32" for each in program.instructions):
            self._require_int32()

    def _require_int32(self) -> None:
        """Refuses inputs for which the model needs int64, since no kernel is to blame for that."""
        walk = walks.Walk(self.program, self.inputs.values())
        try:
            walk.finish(walks.on(HOST))
        except InvalidArgumentError as error:
            name_sources(error, [self.node(walk.position)])
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.model.precision, self.fallback
        return _loaded, (self.path, self.inputs, str(self.place), *options)

    def program_for(self, inputs: Mapping[str, Array]) -> Program:
        """The calls that the place makes for some inputs, after the passes."""
        return calls_on(self.model, inputs, self.place, self.fallback)

    def as_in_file(self, inputs: Mapping[str, Array]) -> Program:
        """The calls that the file has for some inputs."""
        program = self.model.program(inputs)
        return substituted(program, program.domain.sizes_of([x.shape for x in inputs.values()]))

    def without_passes(self, inputs: Mapping[str, Array]) -> Program:
        """The file's calls in the model's precision."""
        program = with_defaults(self.as_in_file(inputs), fallback=self.fallback)
        return in_mixed_precision(program, self.place, DerivedConstants(mapped))

    def kernels(self, device: str) -> list[Kernel | None]:
        """The kernel that would run each call, or None."""
        found = {k: select(self.calls[k], device, None).kernel for k in self._firsts.values()}
        return [found[self._firsts[call.signature()]] for call in self.calls]

    def needs(self, program: Program) -> list[tuple[str, str]]:
        """The ops and dtypes without which the place cannot run one of the model's Programs."""
        return [] if self.fallback else needs_of(program, self.place.device)

    def on_place(self) -> walks.Run:
        return walks.on(self.place, self.fallback)

    def is_first_of_its_kind(self, number: int) -> bool:
        return bool(self._firsts[self.calls[number].signature()] == number)

    def node(self, number: int) -> str:
        """The node of the model's file that made a call."""
        return str(self.program.instructions[number].source)

    def sample(self, number: int) -> Sample:
        """A call with its real inputs. This runs the model up to that call, so ask in order."""
        if self._walk is None or self._walk.position > number:
            self._walk = walks.Walk(self.program, self.inputs.values())
        self._walk.until(number, walks.on(HOST))
        return walks.sample_of(*self._walk.next_call())


def _loaded(
    path: str, inputs: Mapping[str, Array], place: str, precision: str | None, fallback: str | None
) -> ModelCalls:
    return ModelCalls(path, load(path, precision=precision), inputs, 0, place, fallback)
