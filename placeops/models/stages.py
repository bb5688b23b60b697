"""Cuts a model where it needs a value that only a run can give, as for If or NonZero.

A Program is straight, so each stage is one. Its first result is read from the device. Those numbers
join the shapes of the call: they become symbols, and the next stage has guards on them.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from placeops.program import Program, Tensor
from placeops.program.cache import LRUCache
from placeops.program.ir import meta_at, substituted
from placeops.program.passes import extracted
from placeops.program.shapes import Domain
from placeops.program.traced import Traced
from placeops.program.trees import flatten, unflatten
from placeops.registry import TensorMeta
from placeops.registry.internal import SYMBOL_RANGE, Size, Sizes

from .graph import Graph, Key, Node, every_node
from .tracer import ModelTracer, NeedsRead


class Rest(NamedTuple):
    """A trace that has stopped at the start of a node, with what its later nodes read."""

    nodes: Sequence[Node]
    answers: int
    """How many of the latest reads are that node's."""
    passed: Sequence[int]
    """The next stage's inputs, as positions among this one's inputs and then its results."""
    metas: Sequence[TensorMeta]
    static: Program
    """Computes the values that depend only on weights and sizes, so that those stay known."""
    structure: Any
    """That of a list of each key's value. Its tensors are numbered by `positions`."""
    keys: Sequence[Key]
    positions: Sequence[int]
    """Among the next stage's inputs, and then the results of `static`."""
    sizes: Mapping[Key, Any]
    """The values that are symbolic sizes, and no tensors."""


class Cut(NamedTuple):
    program: Program
    rest: Rest | None
    """None if the Program gives the model's outputs."""
    is_random: bool
    """Whether its last input is the seed."""
    trusts_ids: bool


@dataclass(eq=False)
class Stage:
    traced: Traced
    rest: Rest | None
    is_random: bool
    trusts_ids: bool
    next: LRUCache["Stage"] = field(default_factory=LRUCache)

    @property
    def domain(self) -> Domain:
        return self.traced.program.domain


def cut(graph: Graph, tracer: ModelTracer, values: dict[Key, Any], nodes: Sequence[Node]) -> Cut:
    """Trace to the end, or to the first value that must be read."""
    pending, count = list(reversed(nodes)), len(tracer.inputs)

    def finish(results: Sequence[Tensor], rest: Rest | None) -> Cut:
        program = tracer.finish(tracer.inputs, results)
        return Cut(program, rest, len(tracer.inputs) > count, tracer.trusts_ids)

    try:
        return finish(graph.trace(tracer, values, pending), None)
    except NeedsRead as request:
        wanted = request.tensor
    needed = {*(key for x in every_node(pending) for key in x.inputs), *graph.outputs.values()}
    sizes = {key: x for key, x in values.items() if type(x) is Size}
    keys, tensors = [key for key in values if key in needed and key not in sizes], list[Tensor]()
    structure, distinct = flatten([values[k] for k in keys], tensors), {x.value: x for x in tensors}
    data = [x for x in distinct.values() if tracer.reads_inputs(x)]
    static = [x for x in distinct.values() if not tracer.reads_inputs(x)]
    inputs = {x.value for x in tracer.inputs}
    made = [wanted, *(x for x in data if x.value not in inputs)]
    at = {x.value: k for k, x in enumerate([*tracer.inputs, *made])}
    order = {x.value: k for k, x in enumerate([*data, *static])}
    known = tracer.finish([], static)
    rest = Rest(
        pending[::-1],
        tracer.answered + 1,
        [at[x.value] for x in data],
        [x.meta for x in data],
        extracted(known, known.instructions, [], known.outputs),
        structure,
        keys,
        [order[x.value] for x in tensors],
        sizes,
    )
    return finish(made, rest)


def resumed(
    graph: Graph,
    rest: Rest,
    reads: Sequence[Sequence[Any]],
    sizes: Sizes,
    new_tracer: Callable[[list[TensorMeta]], ModelTracer],
) -> Cut:
    """Trace the next stage. `reads` have numbers, and names of the symbols in `sizes`."""
    with closing(new_tracer([meta_at(x, sizes.of) for x in rest.metas])) as tracer:
        for array in rest.static.constants.values():
            tracer.weight(array)
        tensors = [*tracer.inputs, *tracer.inline(substituted(rest.static, sizes), [])]
        found = unflatten(rest.structure, map(tensors.__getitem__, rest.positions))
        values: dict[Key, Any] = dict(zip(rest.keys, found, strict=True))
        values |= {key: sizes.of(x) for key, x in rest.sizes.items()}
        answers = reads[-rest.answers :]
        tracer.answers = [[sizes[x] if type(x) is str else x for x in each] for each in answers]
        return cut(graph, tracer, values, rest.nodes)


def with_read(domain: Domain, numbers: Sequence[Any]) -> Domain:
    """The domain with one more shape. A number that could be a size gets a symbol."""
    names = (x for x in map("u{}".format, itertools.count()) if x not in domain.symbols)
    pattern = tuple(next(names) if type(x) is int and x in SYMBOL_RANGE else x for x in numbers)
    return Domain((*domain.pattern, pattern), domain.guards)
