"""The Program of a function or a model, and how that is bound to a place and to shapes."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from placeops.registry import Array, Place, TensorMeta, place_of, require
from placeops.registry.internal import (
    HOST,
    ShapeEnv,
    Sizes,
    Symbolic,
    choose_place,
    host_integers,
    map_sizes,
    open_place,
    plan_cache,
    preparation,
    recorder_of,
    set_up,
    stored_dtype,
    with_originals,
)

from .folding import DerivedConstants, folded, size_only
from .fusion import optimized
from .ir import Program, substituted
from .narrowing import note_stand_ins
from .passes import with_defaults, with_sources
from .precision import in_mixed_precision
from .replay import Replay, Run
from .symbolic import Log, Variants, new_log, transformed
from .symbolic_replay import SymbolicReplay
from .tensor import Tensor
from .tracer import Tracer, trace
from .trees import flatten, other_leaves, unflatten

_PLAIN_RESULTS = (int, float, complex, str, bytes, type(None), np.dtype, Place)


@dataclass(eq=False)
class Shared:
    """What all the traces of one function or model have in common."""

    derived: DerivedConstants
    """Holds what the passes compute."""
    optimize: bool
    workspace: dict[Hashable, Any] = field(default_factory=dict)
    log: Log = field(default_factory=new_log)


class Traced:
    """A function's Program, and the form of its result."""

    def __init__(self, program: Program, result: Hashable) -> None:
        self.program, self.result = program, result
        self.enclosing = [x for x in program.constants.values() if isinstance(x, Symbolic)]
        """The tensors of an enclosing trace that the function reads."""
        self._fitted: dict[tuple[Place, int], Variants[SymbolicReplay]] = {}

    @classmethod
    def of(
        cls, function: Callable[..., Any], structure: Hashable, arrays: Sequence[Array | TensorMeta]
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

    def sizes_of(self, arrays: Sequence[Array]) -> Sizes:
        """The value of each symbol for these arrays, which must be in the Program's domain."""
        return self.program.domain.sizes_of([x.shape for x in arrays])

    def shown(self, sizes: Sizes, place: Place | None, shared: Shared) -> Program:
        """The Program for a user to read, whose symbols stand for these sizes."""
        passes = (
            functools.partial(_fitted, place, shared.derived, shared.optimize)
            if place
            else lambda x: x
        )
        program = self.program
        return transformed(program, sizes, passes, new_log()) if sizes else passes(program)

    def bind(
        self,
        arrays: Sequence[Array],
        place: Place | None,
        shared: Shared | None = None,
        sizes: Sizes | None = None,
    ) -> Callable[[Sequence[Array]], Any]:
        """Return a function that runs the Program on arrays with the same signature as these.

        Inside another trace, that function inlines the Program instead. With nothing `shared`,
        it is for one call. `sizes` are needed if the arrays' shapes do not give every symbol.
        """
        result, sizes = self.result, self.sizes_of(arrays) if sizes is None else sizes
        if recorder_of([*arrays, *self.enclosing]):
            placed = with_defaults(substituted(self.program, sizes), place=place)
            placed = folded(placed, DerivedConstants()) if sizes else placed

            def record(tensors: Sequence[Array]) -> Any:
                tracer = recorder_of([*tensors, *self.enclosing])
                assert isinstance(tracer, Tracer)
                return unflatten(result, iter(tracer.inline(placed, tensors)))

            return record
        target = self._place_for(arrays, place)
        replay = self._replay(target, sizes, shared)
        steps = [(k, step) for k, x in enumerate(arrays) if (step := preparation(x, target))]
        metas = enumerate(self.program.metas_of(self.program.outputs))
        narrow = [k for k, x in metas if x and stored_dtype(target.device, x.dtype) != x.dtype]
        integers = host_integers(arrays, target)

        def run(arrays: Any) -> Any:
            originals = integers and [arrays[k] for k in integers]
            for position, step in steps:
                arrays[position] = step(arrays[position])
            if integers:
                with with_originals(zip([arrays[k] for k in integers], originals, strict=True)):
                    results = replay(arrays)
            else:
                results = replay(arrays)
            if narrow:
                note_stand_ins(results[k] for k in narrow)
            return unflatten(result, iter(results))

        return run

    def _place_for(self, arrays: Sequence[Array], place: Place | None) -> Place:
        # Numbers, and constants on the host, have no say in the place.
        given = (x for x in arrays if x.shape or place_of(x) != HOST)
        held = (x for x in self.program.constants.values() if type(x) is not np.ndarray)
        target = choose_place(place, map(place_of, itertools.chain(given, held)))
        open_place(target)
        set_up(target.device)
        return target

    def _replay(self, place: Place, sizes: Sizes, shared: Shared | None) -> Run:
        if shared is None:
            program = with_sources(_without_symbols(self.program))
            return Replay(in_mixed_precision(program, place, DerivedConstants()), place, once=True)
        return self.fitted(place, sizes, shared).at(sizes)

    def fitted(self, place: Place, sizes: Sizes, shared: Shared) -> SymbolicReplay:
        """The replay of what the passes make of it, for a place and these sizes."""
        generation = plan_cache.generation  # a registration may change the kernels
        if (variants := self._fitted.get((place, generation))) is None:
            build = functools.partial(SymbolicReplay, place, shared.workspace, shared.log)
            passes = functools.partial(_fitted, place, shared.derived, shared.optimize)
            variants = Variants(with_sources(self.program), passes, build, shared.log)
            current = {key: x for key, x in list(self._fitted.items()) if key[1] == generation}
            self._fitted = current | {(place, generation): variants}
        return variants.get(sizes)


def _without_symbols(program: Program) -> Program:
    """A function of arrays alone runs at once, so it needs the sizes that it took from a trace."""
    env, calls = ShapeEnv.current(), map(program.call_of, program.instructions)
    if not (env and env.symbols and any(call.is_symbolic() for call in calls)):
        return program
    return substituted(program, Sizes(map_sizes(int, env.symbols)))


def _fitted(place: Place, derived: DerivedConstants, optimize: bool, program: Program) -> Program:
    program = optimized(program, place, derived) if optimize else program
    program = in_mixed_precision(program, place, derived)
    if (env := ShapeEnv.current()) and env.symbols:
        size_only(program)  # for its guards: each shape will hold what these calls make
    return program
