"""A model's traces: one for its open sizes, and more for what the guards or the values ask."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple, TypeAlias

from placeops.program import Program
from placeops.program.cache import LRUCache
from placeops.program.constants import interned
from placeops.program.folding import DerivedConstants, folded
from placeops.program.passes import with_defaults
from placeops.program.shapes import Domain, SizeHistory
from placeops.program.symbolic import NOT_READY, Log, with_symbols
from placeops.program.traced import Traced
from placeops.registry import Array, Shape, TensorMeta, is_symbolic, require, to_numpy
from placeops.registry.internal import Symbolic, lock, printing_symbols

from .graph import Graph, Key, text
from .tracer import MAX_READ_ELEMENTS, ModelTracer, NeedsValues

Given: TypeAlias = Mapping[Key, Array]
"""The inputs of a call, and then the weights that it replaces."""


class _Trace(NamedTuple):
    key: Hashable
    domain: Domain
    traced: Traced


class ModelTraces:
    def __init__(
        self, graph: Graph, constants: DerivedConstants, log: Log, precision: str | None
    ) -> None:
        self._precision = precision
        self._graph, self._constants, self._log = graph, constants, log
        self.labels = {key: f"the input {text(name)}" for name, (key, _) in graph.inputs.items()}
        self.labels |= {key: f"the weight {text(name)}" for name, key in graph.weight_keys.items()}
        self.read: frozenset[Key] = frozenset()
        """The inputs whose values decide a shape."""
        names = [
            size_name or (name, axis)
            for name, (_, meta) in graph.inputs.items()
            for axis, size_name in enumerate(graph.size_names.get(name) or [""] * meta.ndim)
        ]
        self._history = SizeHistory([meta.shape for _, meta in graph.inputs.values()], names)
        self._recent = LRUCache[_Trace]()

    def key(self, given: Given, fallback: str | None) -> Hashable:
        """What a trace depends on, apart from the sizes."""
        values = [(key, to_numpy(given[key]).tobytes()) for key in self.read if key in given]
        return *list(given)[len(self._graph.inputs) :], tuple(values), fallback

    def get(self, given: Given, fallback: str | None) -> Traced:
        while True:
            try:
                return self._get(given, fallback)
            except NeedsValues as request:
                keys = [list(given)[position] for position in request.inputs]
            for key in keys:
                self._require_readable(key, given[key])
            with lock:  # if another thread's key were lost, one Program would serve all values
                self.read = self.read.union(keys)

    def trace_without_symbols(self, given: Given) -> None:
        """With numbers for sizes, a trace also checks the indices that follow from them."""
        self._program(given, self.read, None, self._metas(given))

    def _metas(self, given: Given) -> list[TensorMeta]:
        """An input has the file's dtype, also where a device holds it in a narrower one."""
        declared = {key: meta.dtype for key, meta in self._graph.inputs.values()}
        return [TensorMeta(x.shape, declared.get(key, x.dtype)) for key, x in given.items()]

    def _get(self, given: Given, fallback: str | None) -> Traced:
        read, key = self.read, self.key(given, fallback)
        shapes = [tuple(x.shape) for x in given.values()]
        is_inside = is_symbolic(shapes)  # an enclosing trace has the symbols, and gets the guards
        if not is_inside and (
            found := self._recent.find(lambda x: x.key == key and x.domain.admits(shapes))
        ):
            return found.traced
        make = functools.partial(self._program, given, read, fallback)
        metas, count = self._metas(given), len(self._graph.inputs)
        if is_inside:
            return Traced.listing(make(metas))
        reason = self._reason(given, key, shapes)
        pattern = (*self._history.pattern(shapes[:count]), *shapes[count:])
        traced = Traced.listing(with_symbols(make, metas, pattern, self._log))
        self._log.append(reason)
        self._recent.put(traced, _Trace(key, traced.program.domain, traced))
        return traced

    def _program(
        self, given: Given, read: frozenset[Key], fallback: str | None, metas: Sequence[TensorMeta]
    ) -> Program:
        with printing_symbols():
            with closing(ModelTracer(metas)) as tracer:
                tensors = dict(zip(given, tracer.inputs, strict=True))
                for key in read & given.keys():
                    shape = tuple(map(int, tensors[key].shape))  # which leaves a guard
                    values = to_numpy(given[key]).astype(tensors[key].dtype)
                    tensors[key] = tracer.lift(values.reshape(shape))
                program = tracer.finish(tracer.inputs, self._graph.trace(tracer, tensors))
            program = interned(folded(program, self._constants))[0]
            return with_defaults(program, fallback=fallback, precision=self._precision)

    def _reason(self, given: Given, key: Hashable, shapes: Sequence[Shape]) -> str:
        if latest := self._recent.find(lambda each: each.key == key):
            return latest.domain.why_not(shapes, [self.labels[each] for each in given]) or NOT_READY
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
            f"{problem}Such an input may have at most {MAX_READ_ELEMENTS:,} elements.",
        )
