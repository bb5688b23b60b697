"""A model's traces: one for its open sizes, and more for what the guards or the values ask."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from placeops.program import Program
from placeops.program.cache import LRUCache
from placeops.program.constants import interned
from placeops.program.folding import DerivedConstants, folded
from placeops.program.passes import with_defaults
from placeops.program.shapes import Domain, SizeHistory
from placeops.program.symbolic import NOT_READY, Log, guarded
from placeops.program.traced import Traced
from placeops.registry import UNKNOWN, Array, Shape, TensorMeta, is_symbolic, require, to_numpy
from placeops.registry.internal import Sizes, Symbolic, lock, printing_symbols, recorder_of

from .graph import Graph, Key, text
from .stages import Cut, Stage, cut, resumed, with_read
from .tracer import MAX_READ_ELEMENTS, Mode, ModelTracer, NeedsValues

T = TypeVar("T")
Given: TypeAlias = Mapping[Key, Array]
"""The inputs of a call, and then the weights that it replaces."""

MAX_SETTINGS = 8
"""After so many traces for the values of settings, those are read as any other value is."""
MAX_STAGES = 1024
"""Branches multiply the stages, so past this number all but the first ones are dropped."""


class _Trace(NamedTuple):
    key: Hashable
    stage: Stage


class ModelTraces:
    def __init__(
        self, graph: Graph, constants: DerivedConstants, log: Log, precision: str | None
    ) -> None:
        self._precision = precision
        self._graph, self._constants, self._log = graph, constants, log
        self.labels = {key: f"the input {text(name)}" for name, (key, _) in graph.inputs.items()}
        self.labels |= {key: f"the weight {text(name)}" for name, key in graph.weight_keys.items()}
        self._in_signature: dict[str, frozenset[Key]] = {}
        """The inputs that a trace has as constants, for each value of `Mode.signature`."""
        self._settings = set[Hashable]()
        self._histories: dict[Shape, SizeHistory] = {}
        self._recent = LRUCache[_Trace]()
        self._parents: list[weakref.ref[Stage]] = []
        """For each later stage, the one that holds it."""

    def mode(self, arrays: Sequence[Array], fallback: str | None) -> Mode:
        if recorder_of(arrays):  # an enclosing trace cannot wait for a value
            return Mode("everything", fallback=fallback)
        has_few = len(self._settings) < MAX_SETTINGS
        return Mode("settings" if has_few else "nothing", fallback=fallback)

    def in_signature(self, given: Given, mode: Mode) -> frozenset[Key]:
        """The inputs whose values have decided a shape, and can be read on the host in this call.

        One that cannot may not matter here, if this call takes another branch.
        """
        if not (keys := self._in_signature.get(mode.signature)):
            return frozenset()
        arrays = ((k, given[k]) for k in keys if k in given and not isinstance(given[k], Symbolic))
        return frozenset(k for k, x in arrays if math.prod(x.shape) <= MAX_READ_ELEMENTS)

    def key(self, given: Given, mode: Mode, read: frozenset[Key]) -> Hashable:
        """What a trace depends on, apart from the sizes."""
        values = [(key, to_numpy(given[key]).tobytes()) for key in read]
        return tuple(values), *list(given)[len(self._graph.inputs) :], mode

    def first(self, given: Given, mode: Mode) -> Stage:
        """The stage that a call starts with. Most models have no other."""
        return self._with_values(given, mode, functools.partial(self._first, given, mode))

    def after(self, stage: Stage, shapes: Sequence[Shape], count: int, mode: Mode) -> Stage:
        """The next stage, for the shapes of `count` inputs and then all that has been read."""
        if found := stage.next.find(lambda each: each.domain.admits(shapes)):
            return found
        rest, domain = stage.rest, with_read(stage.domain, shapes[-1])
        assert rest is not None
        tracer = functools.partial(ModelTracer, mode=mode._replace(signature="nothing"))
        make = functools.partial(
            resumed, self._graph, rest, domain.pattern[count:], new_tracer=tracer
        )
        made = self._stage(make, domain, shapes, mode)
        if latest := stage.next.find(lambda _: True):
            is_alike = latest.domain.pattern == domain.pattern
            why = is_alike and latest.domain.why_not_at(domain.sizes_of(shapes))
            self._log.append(f"{rest.nodes[0]} read {list(shapes[-1])}: {why or 'a new value'}")
        if len(self._parents) >= MAX_STAGES:
            parents, self._parents = self._parents, []
            for parent in filter(None, (each() for each in parents)):
                parent.next = LRUCache()
        self._parents.append(weakref.ref(stage))
        stage.next.put(made, made)
        return made

    def whole(self, given: Given, mode: Mode, reads: Sequence[Sequence[Any]]) -> Program:
        """One Program for these very sizes and reads, with a seed of 0.

        With numbers for sizes, a trace also checks the indices that follow from them.
        """

        def make(read: frozenset[Key]) -> Program:
            with printing_symbols():
                made = self._cut(given, read, mode, self._metas(given), reads)
                return self._finished(made.program, mode)

        return self._with_values(given, mode, make)

    def _with_values(self, given: Given, mode: Mode, make: Callable[[frozenset[Key]], T]) -> T:
        while True:
            try:
                return make(self.in_signature(given, mode))
            except NeedsValues as request:
                problem = "a shape in this model is random, so it cannot run inside a trace."
                require(max(request.inputs) < len(given), problem)
                keys = [list(given)[position] for position in request.inputs]
            for key in keys:
                self._require_readable(key, given[key])
            with lock:  # if another thread's key were lost, one Program would serve all values
                known = self._in_signature.get(mode.signature, frozenset())
                self._in_signature[mode.signature] = known.union(keys)

    def _metas(self, given: Given) -> list[TensorMeta]:
        """An input has the file's dtype, also where a device holds it in a narrower one."""
        declared = {key: meta.dtype for key, meta in self._graph.inputs.values()}
        return [TensorMeta(x.shape, declared.get(key, x.dtype)) for key, x in given.items()]

    def _first(self, given: Given, mode: Mode, read: frozenset[Key]) -> Stage:
        shapes, metas = [tuple(x.shape) for x in given.values()], self._metas(given)
        if is_symbolic(shapes):  # an enclosing trace has the symbols, and gets the guards
            with printing_symbols():
                made = self._cut(given, read, mode, metas)
                return Stage(Traced.listing(self._finished(made.program, mode)), *made[1:])
        values = self.key(given, mode, read)
        key, count = (values, *map(len, shapes)), len(self._graph.inputs)
        if found := self._recent.find(lambda x: x.key == key and x.stage.domain.admits(shapes)):
            return found.stage
        reason = self._reason(given, key, shapes)
        pattern = (*self._history(shapes[:count]).pattern(shapes[:count]), *shapes[count:])

        def make(sizes: Sizes) -> Cut:
            shapes = ([sizes[x] if isinstance(x, str) else x for x in each] for each in pattern)
            return self._cut(
                given, read, mode, list(map(TensorMeta, shapes, (x.dtype for x in metas)))
            )

        stage = self._stage(make, Domain(pattern), shapes, mode)
        self._log.append(reason)
        self._recent.put(stage, _Trace(key, stage))
        if read and mode.signature == "settings":
            self._settings.add(values)
        return stage

    def _history(self, shapes: Sequence[Shape]) -> SizeHistory:
        if (ranks := tuple(map(len, shapes))) not in self._histories:
            declared, names = [], []
            for (name, (_, meta)), rank in zip(self._graph.inputs.items(), ranks, strict=True):
                declared.append((UNKNOWN,) * rank if meta.shape is None else meta.shape)
                own = self._graph.size_names.get(name) or [""] * rank
                names += [each or (name, axis) for axis, each in enumerate(own)]
            self._histories[ranks] = SizeHistory(declared, names)
        return self._histories[ranks]

    def _stage(
        self, make: Callable[[Sizes], Cut], domain: Domain, shapes: Sequence[Shape], mode: Mode
    ) -> Stage:
        cuts = []

        def program(sizes: Sizes) -> Program:
            with printing_symbols():
                cuts.append(make(sizes))
                return self._finished(cuts[-1].program, mode)

        made = guarded(program, domain, domain.sizes_of(shapes), self._log)
        return Stage(Traced.listing(made), *cuts[-1][1:])

    def _cut(
        self,
        given: Given,
        read: frozenset[Key],
        mode: Mode,
        metas: Sequence[TensorMeta],
        reads: Sequence[Sequence[Any]] | None = None,
    ) -> Cut:
        with closing(ModelTracer(metas, mode)) as tracer:
            tensors = dict(zip(given, tracer.inputs, strict=True))
            for key in read:
                shape = tuple(map(int, tensors[key].shape))  # which leaves a guard
                values = to_numpy(given[key]).astype(tensors[key].dtype)
                tensors[key] = tracer.lift(values.reshape(shape))
            tracer.stored.update(tensors[key].value for key in given.keys() & self._graph.weights)
            if reads is not None:
                tracer.answers = list(map(list, reads))
                tracer.seed = tracer.lift(np.zeros(2, np.int32))
            return cut(self._graph, tracer, dict(tensors), self._graph.nodes)

    def _finished(self, program: Program, mode: Mode) -> Program:
        program = interned(folded(program, self._constants))[0]
        return with_defaults(program, fallback=mode.fallback, precision=self._precision)

    def _reason(self, given: Given, key: Hashable, shapes: Sequence[Shape]) -> str:
        if latest := self._recent.find(lambda each: each.key == key):
            labels = [self.labels[each] for each in given]
            return latest.stage.domain.why_not(shapes, labels) or NOT_READY
        if not self._recent.items():
            return "the first call"
        return "the replaced weights, the fallback, or an input whose values decide a shape are new"

    def _require_readable(self, key: Key, array: Array) -> None:
        problem = f"a shape in this model depends on the values of {self.labels[key]}.\n"
        require(
            not isinstance(array, Symbolic),
            f"{problem}So it must be an array, and not an argument that is being traced.",
        )
        require(
            TensorMeta.of(array).size <= MAX_READ_ELEMENTS,
            f"{problem}Inside a trace, it may have at most {MAX_READ_ELEMENTS:,} elements.",
        )
