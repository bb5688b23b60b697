"""A loaded model: a Program with a symbol for each open size, and its weights."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from placeops.program import Program
from placeops.program.cache import LRUCache
from placeops.program.folding import DerivedConstants
from placeops.program.narrowing import narrowed
from placeops.program.storage import mapped
from placeops.program.traced import Shared, Traced
from placeops.registry import (
    Array,
    InvalidArgumentError,
    NotFoundError,
    Place,
    Shape,
    TensorMeta,
    is_integer,
    listed,
    place_of,
    require,
    shapes_agree,
    to_numpy,
    unknown_name,
)
from placeops.registry.internal import (
    HOST,
    Need,
    Symbolic,
    as_array,
    brief,
    check_options,
    choose_place,
    device_limits,
    from_literal,
    in_stored_dtype,
    is_literal,
    lacking,
    parse_place,
    plan_cache,
    recorder_of,
    select,
    shortest_name,
    signature_of,
    stored_dtype,
)

from .graph import AnyRank, Graph, Key, text, type_text
from .stages import Stage
from .tracer import Mode
from .traces import Given, ModelTraces

Inputs: TypeAlias = Mapping[str, Any] | Sequence[Any]


class _Bound(NamedTuple):
    run: Callable[[Sequence[Array]], Any]
    stage: Stage
    place: Place | None
    generation: int


class _Path(NamedTuple):
    """What a call has run and read so far."""

    stages: list[Stage]
    reads: list[tuple[Any, ...]]


class Model:
    """What `load` returns. It pickles, and may be run from several threads.

    `inputs` has a TensorMeta for each name, with -1 for a size that may change. If even the rank
    may, its `shape` is None. `outputs` has the names of the results, and `precision` is what `load`
    was given.
    """

    inputs: dict[str, TensorMeta | AnyRank]
    outputs: tuple[str, ...]
    precision: str | None

    def __init__(
        self,
        graph: Graph,
        optimize: bool = True,
        precision: str | None = None,
        derived: DerivedConstants | None = None,
    ) -> None:
        distinct = {id(x): x for x in graph.weights.values()}
        kept = {number: mapped(x) for number, x in distinct.items()}
        self._graph = replace(graph, weights={key: kept[id(x)] for key, x in graph.weights.items()})
        self.inputs = {name: meta for name, (_, meta) in graph.inputs.items()}
        self.outputs = tuple(graph.outputs)
        self.size_names, self.precision = graph.size_names, precision
        self.example_shapes = graph.example_shapes
        constants = derived or DerivedConstants(mapped)
        self._shared = Shared(constants, optimize)
        self._traces = ModelTraces(self._graph, constants, self._shared.log, precision)
        self._runs = LRUCache[_Bound]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._graph, self._shared.optimize, self.precision)

    def __repr__(self) -> str:
        inputs = (f"{text(name)}: {type_text(x)}" for name, x in self.inputs.items())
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
        seed: int | Array | None = None,
    ) -> dict[str, Array]:
        """The outputs by name, in the file's order, as arrays on the place.

        Args:
            inputs: A dict by name, or a list in the file's order. Nothing is cast.
            weights: Arrays that take the place of some of `weights`, in this call only.
            place: Where to run. By default, where the inputs live.
            fallback: As for `run_op`, for every op.
            seed: For a model that draws random numbers: an integer, or two in an int32 array.
                By default, each call draws new ones.
        """
        check_options(None, fallback)
        given, target = self._given(inputs, weights), None if place is None else parse_place(place)
        mode, path = self._traces.mode([*given.values(), seed], fallback), _Path([], [])
        run = functools.partial(self._run, given, target, seed)
        try:
            results = run(mode, path)
        except (NotFoundError, InvalidArgumentError) as error:
            # An embedding first gets its ids as they are, so a device needs no integer arithmetic.
            if "out of range" in str(error) and any(each.trusts_ids for each in path.stages):
                with contextlib.suppress(NotFoundError, InvalidArgumentError):
                    results = run(mode._replace(wraps_ids=True), _Path([], []))
                    return dict(zip(self.outputs, results, strict=True))
            self._explain(error, given, target, mode, path)
            raise
        return dict(zip(self.outputs, results, strict=True))

    def _run(
        self, given: Given, place: Place | None, seed: Any, mode: Mode, path: _Path
    ) -> list[Array]:
        def signature() -> Hashable:
            key = self._traces.key(given, mode, self._traces.in_signature(given, mode))
            return signature_of((key, place, plan_cache.generation), arrays, {}, None)

        arrays = list(given.values())
        bound = self._runs.get(signature())
        path.stages.append(stage := bound.stage if bound else self._traces.first(given, mode))
        noise = [_key_for_noise(seed, mode)] if stage.is_random else []
        bound = bound or self._bind(stage, given, noise, place, mode, signature())
        results: list[Array] = bound.run(arrays := arrays + noise)
        while rest := stage.rest:
            path.reads.append(tuple(to_numpy(results[0]).ravel().tolist()))
            shapes = [*(tuple(x.shape) for x in given.values()), *path.reads]
            path.stages.append(stage := self._traces.after(stage, shapes, len(given), mode))
            arrays = list(map([*arrays, *results].__getitem__, rest.passed))
            if stage.is_random:
                arrays += (noise := noise or [_key_for_noise(seed, mode)])
            sizes = stage.domain.sizes_of(shapes)
            results = stage.traced.bind(arrays, bound.place, self._shared, sizes)(arrays)
        return results

    def _explain(
        self, error: Exception, given: Given, place: Place | None, mode: Mode, path: _Path
    ) -> None:
        """Raise an error that says more: all that the place lacks, or the node at fault."""
        if not path.stages:
            return
        stage, shapes = path.stages[-1], [*(x.shape for x in given.values()), *path.reads]
        try:
            for value, x in given.items():
                if (
                    type(x) is np.ndarray
                    and value not in self._traces.in_signature(given, mode)
                    and place
                ):
                    in_stored_dtype(self._traces.labels[value], x, place.device)
            if isinstance(error, InvalidArgumentError) and stage.domain.symbols:
                self._traces.whole(given, mode, path.reads)
            elif isinstance(error, NotFoundError) and mode.fallback is None:
                place = self._place_for(given, place, mode)
                _require_kernels(self._calls(stage.traced, shapes, place), place)
        except (NotFoundError, InvalidArgumentError) as clearer:
            raise clearer from None

    def program(self, inputs: Inputs, *, place: str | Place | None = None) -> Program:
        """The Program that serves these inputs. Print it to see one line for each op.

        It is as the file has it, or given a `place`, as it runs there after the passes. If a branch
        or a size depends on data, the model is run on cpu, and the Program is that of this one run.
        """
        traced = self._traced(given := self._given(inputs, None), None)
        target = None if place is None else parse_place(place)
        return traced.shown(traced.sizes_of([*given.values()]), target, self._shared)

    def _traced(self, given: Given, fallback: str | None) -> Traced:
        """One Program for a whole call, with a seed of 0."""
        stage = self._traces.first(given, mode := self._traces.mode([*given.values()], fallback))
        if not (stage.rest or stage.is_random):
            return stage.traced
        path = _Path([], [])
        if stage.rest:
            self._run({key: to_numpy(x) for key, x in given.items()}, HOST, 0, mode, path)
        return Traced.listing(self._traces.whole(given, mode, path.reads))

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

    def _checked(self, key: Key, x: Any, meta: TensorMeta | AnyRank) -> Array:
        label = self._traces.labels[key]
        if type(x) is not np.ndarray and not isinstance(x, Symbolic):
            x = from_literal(label, x, meta.dtype) if is_literal(x) else as_array(label, x)
        has_dtype = x.dtype == meta.dtype or x.dtype.name == meta.dtype.name  # in either byte order
        if not (has_dtype or isinstance(x, Symbolic)):
            has_dtype = x.dtype == stored_dtype(place_of(x).device, meta.dtype)
        if not (has_dtype and (meta.shape is None or shapes_agree(tuple(x.shape), meta.shape))):
            raise InvalidArgumentError(
                f"{label} is {x.dtype.name}{list(x.shape)}, but the model takes "
                f"{type_text(meta)}.\nInputs are never cast, and -1 is any size."
            )
        return x

    def _place_for(self, given: Given, place: Place | None, mode: Mode) -> Place:
        read = self._traces.in_signature(given, mode)
        placed = {k: place_of(x) for k, x in given.items() if x.shape and k not in read}
        inputs = {key for key, _ in self._graph.inputs.values()}
        # Weights on the host have no say, since the model's own are there too.
        return choose_place(place, (x for k, x in placed.items() if k in inputs or x != HOST))

    def _bind(
        self,
        stage: Stage,
        given: Given,
        noise: list[Array],
        place: Place | None,
        mode: Mode,
        key: Hashable,
    ) -> _Bound:
        """Within a trace nothing is kept, and that trace chooses the place."""
        arrays, generation = [*given.values(), *noise], plan_cache.generation
        if recorder_of(arrays) is None:
            place = self._place_for(given, place, mode)
        for value, meta in self._graph.inputs.values():
            x = given[value]
            if x.dtype.name != meta.dtype.name and (recorder_of(arrays) or place_of(x) != place):
                raise InvalidArgumentError(
                    f"{self._traces.labels[value]} is {x.dtype}, which stands for {meta.dtype} "
                    f"only in a run on {place_of(x)}."
                )
        bound = _Bound(stage.traced.bind(arrays, place, self._shared), stage, place, generation)
        self._runs.keep_only(lambda each: each.generation == generation)
        if mode.signature != "everything":
            self._runs.put(key, bound)
        return bound

    def _calls(self, traced: Traced, shapes: Sequence[Shape], place: Place) -> Program:
        sizes = traced.program.domain.sizes_of(shapes)
        return narrowed(traced.fitted(place, sizes, self._shared).program_at(sizes), place)


def calls_on(model: Model, inputs: Inputs, place: Place, fallback: str | None = None) -> Program:
    """What a place runs for these inputs: a Program with no arithmetic on sizes."""
    given = model._given(inputs, None)
    return model._calls(model._traced(given, fallback), [x.shape for x in given.values()], place)


def _key_for_noise(seed: Any, mode: Mode) -> Array:
    if seed is None:
        problem = "this model draws random numbers, which a trace would repeat at every call."
        require(mode.signature != "everything", f"{problem}\nGive `seed`, as two int32 numbers.")
        seed = secrets.randbits(64)
    if is_integer(seed):
        return np.array([int(seed) % 2**64], np.uint64).view(np.int32)
    is_key = getattr(seed, "shape", None) == (2,) and seed.dtype == "int32"
    require(is_key, f"seed must be an integer, or an int32 array of two, got {brief(seed)}.")
    return seed if isinstance(seed, Symbolic) else to_numpy(seed).copy()


def _unmet(program: Program, device: str) -> list[Need]:
    calls = {x.signature(): x for x in map(program.call_of, program.instructions)}.values()
    return [
        need for x in calls if not select(x, device, None).kernel for need in lacking(x, device)
    ]


def needs_of(program: Program, device: str) -> list[tuple[str, str]]:
    """Each op and dtype that a device lacks for a program, followed down through composites."""
    return sorted({(shortest_name(op), dtype) for op, dtype in _unmet(program, device)})


def limits_met(program: Program, device: str) -> str:
    """Sentences on the device's limits that a program runs into, or an empty string."""
    return device_limits(_unmet(program, device), device)


def _require_kernels(program: Program, place: Place) -> None:
    if needs := needs_of(program, place.device):
        raise NotFoundError(
            f"{place} has no kernel for {listed(f'{op} in {dtype}' for op, dtype in needs)}, "
            f"which this model needs.\n{limits_met(program, place.device) or 'Register those.'}\n"
            "With fallback='cpu', they run on the host."
        )
