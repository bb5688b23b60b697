"""A loaded model: one Program for each signature of its inputs, all on the same weights."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from placeops.program import Program
from placeops.program.cache import LRUCache
from placeops.program.constants import interned
from placeops.program.fusion import DerivedConstants, optimized
from placeops.program.passes import with_defaults
from placeops.program.storage import mapped
from placeops.program.traced import Traced
from placeops.registry import (
    Array,
    NotFoundError,
    Place,
    TensorMeta,
    listed,
    place_of,
    require,
    shapes_agree,
    to_numpy,
)
from placeops.registry.internal import (
    Symbolic,
    as_array,
    brief,
    check_options,
    choose_place,
    from_literal,
    is_literal,
    lacking,
    lock,
    parse_place,
    plan_cache,
    select,
    shortest_name,
    signature_of,
)

from .folding import MAX_READ_ELEMENTS, FoldingTracer, NeedsValues
from .graph import Graph, text

Inputs: TypeAlias = Mapping[str, Any] | Sequence[Any]


class _Bound(NamedTuple):
    run: Callable[[Sequence[Array]], Any]
    generation: int


class Model:
    """What `load` returns. It pickles, and may be run from several threads.

    `inputs` has a TensorMeta for each name, with -1 for a size that may change. `outputs` has the
    names of the results.
    """

    inputs: dict[str, TensorMeta]
    outputs: tuple[str, ...]

    def __init__(self, graph: Graph, optimize: bool = True) -> None:
        distinct = {id(x): x for x in graph.weights.values()}
        kept = {number: mapped(x) for number, x in distinct.items()}
        self._graph = replace(graph, weights={key: kept[id(x)] for key, x in graph.weights.items()})
        self.inputs = {name: meta for name, (_, meta) in graph.inputs.items()}
        self.outputs = tuple(graph.outputs)
        self.size_names = graph.size_names
        self._read: frozenset[str] = frozenset()
        """The inputs whose values decide a shape, and so are part of the signature."""
        self._programs = LRUCache[Program]()
        self._derived = DerivedConstants(mapped) if optimize else None
        self._runs = LRUCache[_Bound]()
        self._workspace: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._graph, self._derived is not None)

    def __repr__(self) -> str:
        inputs = (f"{text(name)}: {x.dtype}{list(x.shape)}" for name, x in self.inputs.items())
        return f"<Model ({listed(inputs)}) -> {listed(map(text, self.outputs))}>"

    def run(
        self, inputs: Inputs, *, place: str | Place | None = None, fallback: str | None = None
    ) -> dict[str, Array]:
        """The outputs by name, in the file's order, as arrays on the place.

        Args:
            inputs: A dict by name, or a list in the file's order. Nothing is cast.
            place: Where to run. By default, where the inputs live.
            fallback: As for `run_op`, for every op.
        """
        check_options(None, fallback)
        given = self.checked(inputs)
        arrays, target = list(given.values()), None if place is None else parse_place(place)

        def signature() -> Hashable:
            key = self._values_read(given), target, fallback, plan_cache.generation
            return signature_of(key, arrays, {}, None)

        if (bound := self._runs.get(signature())) is None:
            run, generation = self._bind(given, target, fallback), plan_cache.generation
            bound = _Bound(run, generation)
            self._runs.keep_only(lambda each: each.generation == generation)
            if (key := signature()) is not None:  # there is none within a trace
                self._runs.put(key, bound)
        return dict(zip(self.outputs, bound.run(arrays), strict=True))

    def program(self, inputs: Inputs, *, place: str | Place | None = None) -> Program:
        """The Program for these inputs. Print it to see one line for each op.

        It is as the file has it, or given a `place`, as it runs there after the passes.
        """
        program = self._program(self.checked(inputs))
        return program if place is None else self._fitted(program, parse_place(place), None)

    def checked(self, inputs: Inputs) -> dict[str, Array]:
        """Check the inputs, and return them as arrays by name, in the file's order."""
        names = listed(map(text, self.inputs))
        if not isinstance(inputs, Mapping | list | tuple):
            got = brief(inputs)
            require(
                False, f"inputs must be a dict or a list of arrays, got {got}.\nInputs: {names}."
            )
        if not isinstance(inputs, Mapping):
            require(
                len(inputs) == len(self.inputs),
                f"got {len(inputs)} inputs.\nThe model takes: {names}.",
            )
            inputs = dict(zip(self.inputs, inputs, strict=True))
        if inputs.keys() != self.inputs.keys():
            require(
                False, f"got the inputs {listed(map(text, inputs))}.\nThe model takes: {names}."
            )
        arrays = {}
        for name, meta in self.inputs.items():
            x, label = inputs[name], f"the input {text(name)}"
            if not isinstance(x, Symbolic):
                x = from_literal(label, x, meta.dtype) if is_literal(x) else as_array(label, x)
            if x.dtype.name != meta.dtype.name or not shapes_agree(tuple(x.shape), meta.shape):
                require(
                    False,
                    f"{label} is {x.dtype.name}{list(x.shape)}, but the model takes "
                    f"{meta.dtype}{list(meta.shape)}.\nInputs are never cast, and -1 is any size.",
                )
            arrays[name] = x
        return arrays

    def _values_read(self, given: Mapping[str, Array]) -> Hashable:
        return tuple((name, to_numpy(given[name]).tobytes()) for name in self._read)

    def _program(self, given: Mapping[str, Array]) -> Program:
        metas = tuple(map(TensorMeta.of, given.values()))
        while True:
            read, key = self._read, (metas, self._values_read(given))
            if (program := self._programs.get(key)) is not None:
                return program
            tracer = FoldingTracer(metas)
            tensors = dict(zip(given, tracer.inputs, strict=True))
            tensors |= {name: tracer.lift(to_numpy(given[name])) for name in read}
            try:
                program = tracer.finish(tracer.inputs, self._graph.trace(tracer, tensors))
            except NeedsValues as request:
                names = self._readable(given, request.inputs)
                with lock:  # if another thread's name were lost, one Program would serve all values
                    self._read |= names
                continue
            finally:
                tracer.close()
            self._programs.put(key, program := interned(program)[0])
            return program

    def _readable(self, given: Mapping[str, Array], positions: Sequence[int]) -> frozenset[str]:
        names = frozenset(list(given)[position] for position in positions)
        for name in names:
            require(
                TensorMeta.of(given[name]).size <= MAX_READ_ELEMENTS,
                f"a shape in this model depends on the values of the input {text(name)}.\n"
                f"Such an input may have at most {MAX_READ_ELEMENTS:,} elements.",
            )
        return names

    def _fitted(self, traced: Program, place: Place, fallback: str | None) -> Program:
        program = with_defaults(traced, fallback=fallback)
        return program if self._derived is None else optimized(program, place, self._derived)

    def _bind(
        self, given: Mapping[str, Array], place: Place | None, fallback: str | None
    ) -> Callable[[Sequence[Array]], Any]:
        program, arrays = self._program(given), [*given.values()]
        if any(isinstance(x, Symbolic) for x in arrays):  # the enclosing trace gets the passes
            program = with_defaults(program, fallback=fallback)
        else:
            placed = (x for name, x in given.items() if x.shape and name not in self._read)
            place = choose_place(place, map(place_of, placed))
            program = self._fitted(program, place, fallback)
            _require_kernels(program, place, fallback)
        return Traced.listing(program).bind(arrays, place, self._workspace)


def needs_of(program: Program, device: str) -> list[tuple[str, str]]:
    """Each op and dtype that a device lacks for a program, followed down through composites."""
    calls = {x.signature(): x for x in map(program.call_of, program.instructions)}.values()
    unserved = (x for x in calls if not select(x, device, None).kernel)
    return sorted(
        {(shortest_name(op), dtype) for x in unserved for op, dtype in lacking(x, device)}
    )


def _require_kernels(program: Program, place: Place, fallback: str | None) -> None:
    if fallback is None and (needs := needs_of(program, place.device)):
        raise NotFoundError(
            f"{place} has no kernel for {listed(f'{op} in {dtype}' for op, dtype in needs)}, "
            "which this model needs.\n"
            "Register those, or pass fallback='cpu' to run them on the host."
        )
