"""A Python function's Program for one signature, and how that is bound to a place."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from placeops.registry import Array, Place, TensorMeta, place_of, require
from placeops.registry.internal import (
    HOST,
    Symbolic,
    choose_place,
    open_place,
    preparation,
    recorder_of,
    set_up,
)

from .fusion import DerivedConstants, optimized
from .ir import Program
from .passes import with_defaults, with_sources
from .replay import Replay
from .tensor import Tensor
from .tracer import Tracer, trace
from .trees import flatten, other_leaves, unflatten

_PLAIN_RESULTS = (int, float, complex, str, bytes, type(None), np.dtype, Place)


class Traced:
    """A function's Program for one signature, and the form of its result."""

    def __init__(self, program: Program, result: Hashable) -> None:
        self.program, self.result = program, result
        self.enclosing = [x for x in program.constants.values() if isinstance(x, Symbolic)]
        """The tensors of an enclosing trace that the function reads."""

    @classmethod
    def of(
        cls, function: Callable[..., Any], structure: Hashable, arrays: Sequence[Array]
    ) -> "Traced":
        forms = []

        def results(tracer: Tracer, tensors: list[Tensor]) -> list[Array]:
            args, kwargs = unflatten(structure, iter(tensors))
            leaves: list[Array] = []
            forms.append(flatten(function(*args, **kwargs), leaves))
            for each in other_leaves(forms[0]):
                require(
                    isinstance(each, _PLAIN_RESULTS),
                    f"a traced function returned a {type(each).__name__}, which may hide arrays."
                    "\nReturn tuples, lists and dicts of arrays, numbers and strings.",
                )
            return leaves

        return cls(trace(results, [TensorMeta.of(each) for each in arrays]), forms[0])

    @classmethod
    def listing(cls, program: Program) -> "Traced":
        """Wrap a Program so that its result is the list of its outputs."""
        return cls(program, flatten([np.empty(0)] * len(program.outputs), []))

    def bind(
        self,
        arrays: Sequence[Array],
        place: Place | None,
        workspace: dict[Hashable, Any] | None = None,
        derived: DerivedConstants | None = None,
    ) -> Callable[[Sequence[Array]], Any]:
        """Return a function that runs the Program on arrays with the same signature as these.

        Inside another trace, that function inlines the Program instead. With no `workspace`, it is
        for one call. The passes run only if `derived` is given, to hold what they compute.
        """
        program, result = self.program, self.result
        if recorder_of([*arrays, *self.enclosing]):
            placed = with_defaults(program, place=place)

            def record(tensors: Sequence[Array]) -> Any:
                tracer = recorder_of([*tensors, *self.enclosing])
                assert isinstance(tracer, Tracer)
                return unflatten(result, iter(tracer.inline(placed, tensors)))

            return record
        # Numbers, and constants on the host, have no say in the place.
        given = [x for x in arrays if x.shape or place_of(x) != HOST]
        given += [x for x in program.constants.values() if place_of(x) != HOST]
        target = choose_place(place, map(place_of, given))
        open_place(target)
        set_up(target.device)
        program = with_sources(program)
        if derived is not None:
            program = optimized(program, target, derived)
        replay = Replay(program, target, workspace=workspace, once=workspace is None)
        steps = [(k, step) for k, x in enumerate(arrays) if (step := preparation(x, target))]

        def run(arrays: Any) -> Any:
            for position, step in steps:
                arrays[position] = step(arrays[position])
            return unflatten(result, iter(replay(arrays)))

        return run
