"""A loaded model: a Program with a symbol for each open size, and its weights."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from placeops.program import Program
from placeops.program.cache import LRUCache
from placeops.program.constants import interned
from placeops.program.folding import DerivedConstants, folded
from placeops.program.passes import with_defaults
from placeops.program.shapes import SizeHistory
from placeops.program.storage import mapped
from placeops.program.symbolic import with_symbols
from placeops.program.traced import Shared, Traced
from placeops.registry import (
    Array,
    InvalidArgumentError,
    NotFoundError,
    Place,
    Shape,
    TensorMeta,
    is_symbolic,
    listed,
    place_of,
    require,
    shapes_agree,
    to_numpy,
    unknown_name,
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
    printing_symbols,
    select,
    shortest_name,
    signature_of,
)

from .graph import Graph, Key, text
from .tracer import MAX_READ_ELEMENTS, ModelTracer, NeedsValues

Inputs: TypeAlias = Mapping[str, Any] | Sequence[Any]


class _Bound(NamedTuple):
    run: Callable[[Sequence[Array]], Any]
    generation: int


class _Trace(NamedTuple):
    key: Hashable
    """The weights that are replaced, the values that were read, and the fallback."""
    traced: Traced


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
        self._labels = {key: f"the input {text(name)}" for name, (key, _) in graph.inputs.items()}
        self._labels |= {key: f"the weight {text(name)}" for name, key in graph.weight_keys.items()}
        self._read: frozenset[Key] = frozenset()
        """The inputs whose values decide a shape, and so are part of the signature."""
        names = [
            name or (position, axis)
            for position, (x, meta) in enumerate(self.inputs.items())
            for axis, name in enumerate(self.size_names.get(x) or [""] * meta.ndim)
        ]
        self._history = SizeHistory([x.shape for x in self.inputs.values()], names)
        self._traces, self._runs = LRUCache[_Trace](), LRUCache[_Bound]()
        self._constants = DerivedConstants(mapped)
        self._shared = Shared(self._constants if optimize else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._graph, self._shared.derived is not None)

    def __repr__(self) -> str:
        inputs = (f"{text(name)}: {x.dtype}{list(x.shape)}" for name, x in self.inputs.items())
        return f"<Model ({listed(inputs)}) -> {listed(map(text, self.outputs))}>"

    @property
    def weights(self) -> dict[str, Array]:
        """The file's float tensors by name, as read-only NumPy arrays, in a new dict."""
        return {name: self._graph.weights[key] for name, key in self._graph.weight_keys.items()}

    def run(
        self,
        inputs: Inputs,
        *,
        weights: Mapping[str, Any] | None = None,
        place: str | Place | None = None,
        fallback: str | None = None,
    ) -> dict[str, Array]:
        """The outputs by name, in the file's order, as arrays on the place.

        Args:
            inputs: A dict by name, or a list in the file's order. Nothing is cast.
            weights: Arrays that take the place of some of `weights`, in this call only.
            place: Where to run. By default, where the inputs live.
            fallback: As for `run_op`, for every op.
        """
        check_options(None, fallback)
        given = self._given(inputs, weights)
        arrays, target = list(given.values()), None if place is None else parse_place(place)

        def signature() -> Hashable:
            key = self._key(given, fallback), target, plan_cache.generation
            return signature_of(key, arrays, {}, None)

        if (bound := self._runs.get(signature())) is None:
            run, generation = self._bind(given, target, fallback), plan_cache.generation
            bound = _Bound(run, generation)
            self._runs.keep_only(lambda each: each.generation == generation)
            if (key := signature()) is not None:  # there is none within a trace
                self._runs.put(key, bound)
        try:
            return dict(zip(self.outputs, bound.run(arrays), strict=True))
        except NotFoundError:
            if fallback is None:
                place = self._place_for(given, target)
                _require_kernels(self._program_at(given, place), place)
            raise

    def program(self, inputs: Inputs, *, place: str | Place | None = None) -> Program:
        """The Program that serves these inputs. Print it to see one line for each op.

        It is as the file has it, or given a `place`, as it runs there after the passes.
        """
        traced = self._traced(given := self._given(inputs, None), None)
        sizes, target = (
            traced.sizes_of([*given.values()]),
            None if place is None else parse_place(place),
        )
        return traced.shown(sizes, target, self._shared)

    def why_traced(self) -> list[str]:
        """The reason for each of its latest traces, the oldest first."""
        return list(self._shared.log)

    def checked(self, inputs: Inputs) -> dict[str, Array]:
        """Check the inputs, and return them as arrays by name, in the file's order."""
        return dict(zip(self.inputs, self._given(inputs, None).values(), strict=True))

    def _given(self, inputs: Inputs, weights: Mapping[str, Any] | None) -> dict[Key, Array]:
        """The checked inputs, and then the weights that are replaced, by their keys."""
        inputs, graph = self._by_name(inputs), self._graph
        given = {
            key: self._checked(key, inputs[name], meta)
            for name, (key, meta) in graph.inputs.items()
        }
        if weights is None:
            return given
        require(
            isinstance(weights, Mapping), f"weights must be a dict, got {type(weights).__name__}."
        )
        for name in weights.keys() - graph.weight_keys.keys():
            raise InvalidArgumentError(unknown_name("weight", name, graph.weight_keys, "`weights`"))
        return given | {
            key: self._checked(key, weights[name], TensorMeta.of(graph.weights[key]))
            for name, key in graph.weight_keys.items()
            if name in weights
        }

    def _by_name(self, inputs: Inputs) -> Mapping[str, Any]:
        if isinstance(inputs, Mapping):
            if inputs.keys() == self.inputs.keys():
                return inputs
            problem = f"got the inputs {listed(map(text, inputs))}.\nThe model takes"
        elif isinstance(inputs, list | tuple):
            if len(inputs) == len(self.inputs):
                return dict(zip(self.inputs, inputs, strict=True))
            problem = f"got {len(inputs)} inputs.\nThe model takes"
        else:
            problem = f"inputs must be a dict or a list of arrays, got {brief(inputs)}.\nInputs"
        raise InvalidArgumentError(f"{problem}: {listed(map(text, self.inputs))}.")

    def _checked(self, key: Key, x: Any, meta: TensorMeta) -> Array:
        label = self._labels[key]
        if type(x) is not np.ndarray and not isinstance(x, Symbolic):
            x = from_literal(label, x, meta.dtype) if is_literal(x) else as_array(label, x)
        has_dtype = x.dtype == meta.dtype or x.dtype.name == meta.dtype.name  # in either byte order
        if not (has_dtype and shapes_agree(tuple(x.shape), meta.shape)):
            raise InvalidArgumentError(
                f"{label} is {x.dtype.name}{list(x.shape)}, but the model takes "
                f"{meta.dtype}{list(meta.shape)}.\nInputs are never cast, and -1 is any size."
            )
        return x

    def _key(self, given: Mapping[Key, Array], fallback: str | None) -> Hashable:
        """What a trace depends on, apart from the sizes."""
        read = [(key, to_numpy(given[key]).tobytes()) for key in self._read if key in given]
        return *list(given)[len(self.inputs) :], tuple(read), fallback

    def _traced(self, given: Mapping[Key, Array], fallback: str | None) -> Traced:
        shapes = [tuple(x.shape) for x in given.values()]
        while True:
            read, key = self._read, self._key(given, fallback)
            if not is_symbolic(shapes) and (
                found := self._traces.find(lambda x: x.key == key and _admits(x.traced, shapes))  # noqa: B023
            ):
                return found.traced
            try:
                return self._trace(given, read, key, fallback)
            except NeedsValues as request:
                keys = self._readable(given, request.inputs)
                with lock:  # if another thread's key were lost, one Program would serve all values
                    self._read |= keys

    def _trace(
        self, given: Mapping[Key, Array], read: frozenset[Key], key: Hashable, fallback: str | None
    ) -> Traced:
        metas, log = list(map(TensorMeta.of, given.values())), self._shared.log
        shapes, count = [x.shape for x in metas], len(self.inputs)

        @printing_symbols()
        def make(metas: Sequence[TensorMeta]) -> Program:
            with closing(ModelTracer(metas)) as tracer:
                tensors = dict(zip(given, tracer.inputs, strict=True))
                for each in read & given.keys():
                    shape = tuple(map(int, tensors[each].shape))  # which leaves a guard
                    tensors[each] = tracer.lift(to_numpy(given[each]).reshape(shape))
                program = tracer.finish(tracer.inputs, self._graph.trace(tracer, tensors))
            return with_defaults(interned(folded(program, self._constants))[0], fallback=fallback)

        if is_symbolic(shapes):  # an enclosing trace has the symbols, and gets the guards
            return Traced.listing(make(metas))
        reason = self._reason(given, key)
        pattern = (*self._history.pattern(shapes[:count]), *shapes[count:])
        traced = Traced.listing(with_symbols(make, metas, pattern, log))
        log.append(reason)
        self._traces.put(traced, _Trace(key, traced))
        return traced

    def _reason(self, given: Mapping[Key, Array], key: Hashable) -> str:
        if (
            latest := self._traces.find(lambda each: each.key == key)
        ) and latest.traced.program.domain:
            shapes, labels = [x.shape for x in given.values()], [self._labels[x] for x in given]
            return latest.traced.program.domain.why_not(shapes, labels)
        if not self._traces.items():
            return "the first call"
        return "the replaced weights, the fallback, or an input whose values decide a shape are new"

    def _readable(self, given: Mapping[Key, Array], positions: Sequence[int]) -> frozenset[Key]:
        keys = frozenset(list(given)[position] for position in positions)
        for key in keys:
            problem = f"a shape in this model depends on the values of {self._labels[key]}.\n"
            require(
                not isinstance(given[key], Symbolic),
                f"{problem}So it must be an array, and not an argument that is being traced.",
            )
            require(
                TensorMeta.of(given[key]).size <= MAX_READ_ELEMENTS,
                f"{problem}Such an input may have at most {MAX_READ_ELEMENTS:,} elements.",
            )
        return keys

    def _place_for(self, given: Mapping[Key, Array], place: Place | None) -> Place:
        placed = (x for key, x in given.items() if x.shape and key not in self._read)
        return choose_place(place, map(place_of, placed))

    def _bind(
        self, given: Mapping[Key, Array], place: Place | None, fallback: str | None
    ) -> Callable[[Sequence[Array]], Any]:
        traced, arrays = self._traced(given, fallback), [*given.values()]
        if not any(isinstance(x, Symbolic) for x in arrays):  # or the enclosing trace chooses
            place = self._place_for(given, place)
        return traced.bind(arrays, place, self._shared)

    def _program_at(self, given: Mapping[Key, Array], place: Place) -> Program:
        traced = self._traced(given, None)
        sizes = traced.sizes_of([*given.values()])
        return traced.fitted(place, sizes, self._shared).program_at(sizes)


def _admits(traced: Traced, shapes: Sequence[Shape]) -> bool:
    return traced.program.domain is not None and traced.program.domain.admits(shapes)


def calls_on(model: Model, inputs: Inputs, place: Place) -> Program:
    """What a place runs for these inputs: a Program with no arithmetic on sizes."""
    return model._program_at(model._given(inputs, None), place)


def needs_of(program: Program, device: str) -> list[tuple[str, str]]:
    """Each op and dtype that a device lacks for a program, followed down through composites."""
    calls = {x.signature(): x for x in map(program.call_of, program.instructions)}.values()
    unserved = (x for x in calls if not select(x, device, None).kernel)
    return sorted(
        {(shortest_name(op), dtype) for x in unserved for op, dtype in lacking(x, device)}
    )


def _require_kernels(program: Program, place: Place) -> None:
    if needs := needs_of(program, place.device):
        raise NotFoundError(
            f"{place} has no kernel for {listed(f'{op} in {dtype}' for op, dtype in needs)}, "
            "which this model needs.\n"
            "Register those, or pass fallback='cpu' to run them on the host."
        ) from None
