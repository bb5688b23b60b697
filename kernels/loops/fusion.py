"""The pass that merges a Program's calls of generated kernels into loops.

Each call in turn tries to join the groups that make its inputs. A group runs where its last call
stood, so it can grow only until some other call has read one of its results.
"""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from placeops.kernels.common import private_op
from placeops.opdefs import PRIMITIVES
from placeops.program import Instruction, Program, kernels_of
from placeops.registry import (
    Kernel,
    Place,
    TensorMeta,
    Trait,
    always_equal,
    size_hint,
)

from .calls import FUSED, PRODUCTS
from .ir import Loop, Nest
from .regions import MOST_OPERANDS, NotOneLoopError, nest_of_calls

Group: TypeAlias = tuple[int, ...]
"""The positions of some calls, in order."""
Test: TypeAlias = Callable[[Group], object]
_MOST_CALLS = 64
_CANDIDATES = {f"placeops::{x}" for x in PRIMITIVES if x not in ("gather", "scatter_add", "concat")}


def moves_rows(call: Instruction) -> bool:
    """Is it neither a product nor a transpose of the last axis? On cpu and gpu those have faster
    kernels of their own, which move tiles."""
    perm = call.attrs.get("perm", ())
    return call.op.name not in PRODUCTS and (not perm or perm[-1] == len(perm) - 1)


def fuse(
    program: Program, place: Place, fused: Any, joins: Callable[[Instruction, Kernel], bool]
) -> Program:
    """`fused` is the place's kernel for a region, and `joins` says which calls a region may have.

    Elementwise results keep their bits. A call with options of its own stays as it is.
    """
    graph = _Graph(program, place, joins)
    merged = dict(enumerate(program.instructions))
    # Most groups are one loop as they stand, which spares trying each of their calls in turn.
    for members in graph.settled(graph.fusible, [graph.is_small, graph.is_likely, graph.region]):
        if members[1:] and (region := graph.region(members)):
            (nest, inputs), outputs = region, graph.outputs_of(members)
            attrs = nest._asdict() | {"views": tuple(map(tuple, nest.views))}  # plain, for symbols
            attrs["results"] = tuple(program.metas[x].shape for x in outputs)
            dtype = program.metas[inputs[0]].dtype.name
            op = private_op(FUSED, len(inputs), len(outputs), _infer_shape)
            kernel = Kernel(FUSED, place.device, dtype, "generated", 0, fused, builtin=True)
            call = Instruction(op, (*inputs,), attrs, (*outputs,), kernel=kernel)
            merged[members[-1]] = call._replace(source=merged[members[-1]].source)
            for position in members[:-1]:
                del merged[position]
    result: list[Instruction] = []
    reshapes = {x.outputs[0]: x for x in merged.values() if x.outputs[0] in graph.bases}
    for each in [*(x for x in merged.values() if x.outputs[0] not in reshapes), None]:
        for value in each.inputs if each else program.outputs:
            if reshape := reshapes.pop(value, None):
                result.append(reshape._replace(inputs=(graph.bases[value],)))
        result += [each] if each else []
    return replace(program, instructions=tuple(result))


class _Graph:
    """A Program's calls by their positions. A reshape is no work, but another name for an array."""

    def __init__(self, program: Program, place: Place, joins: Callable[..., bool]) -> None:
        self.program, self.fusible, calls = program, list[int](), program.instructions
        self.made: list[Any] = [call.outputs[0] for call in calls]
        self.bases: dict[Any, int] = {}
        kernels = kernels_of(program, place, lambda op: op.full_name in _CANDIDATES)
        for position, (call, kernel) in enumerate(zip(calls, kernels, strict=True)):
            metas = program.metas_of(call.inputs + call.outputs)
            if kernel and all(metas) and not any(call.options().values()) and joins(call, kernel):
                if call.op.name == "reshape":
                    (source,) = call.reads()
                    self.bases[call.outputs[0]] = self.bases.get(source, source)
                elif all(x and 0 not in size_hint(x.shape) for x in metas):
                    self.fusible.append(position)
        given = *(() if x.outputs[0] in self.bases else x.inputs for x in calls), program.outputs
        self.reads = [{self.bases.get(x, x) for x in own} for own in given]
        self.readers = collections.defaultdict(set)
        for position, values in enumerate(self.reads):
            for value in values:
                self.readers[value].add(position)
        self.last_readers = [max(self.readers[value], default=0) for value in self.made]
        self.regions: dict[Group, tuple[Nest, list[int]] | None] = {}

    def outputs_of(self, members: Group) -> list[int]:
        values = [self.made[x] for x in members]
        return [x for x in values if not self.readers[x].issubset(members)] or values[-1:]

    def region(self, members: Group) -> tuple[Nest, list[int]] | None:
        # A cache of the bound method would be a cycle, which keeps the Program's constants alive.
        if members not in self.regions:
            calls, outputs = (
                [self.program.instructions[x] for x in members],
                self.outputs_of(members),
            )
            self.regions[members] = None
            with contextlib.suppress(NotOneLoopError):
                self.regions[members] = nest_of_calls(self.program, calls, self.bases, outputs)
        return self.regions[members]

    def is_small(self, members: Group) -> bool:
        read = set().union(*map(self.reads.__getitem__, members))
        loaded = read.difference(map(self.made.__getitem__, members))
        stored = sum(map(members[-1].__lt__, map(self.last_readers.__getitem__, members)))
        return len(members) <= _MOST_CALLS and len(loaded) + stored <= MOST_OPERANDS

    def is_likely(self, members: Group) -> object:
        """An elementwise call seldom spoils a loop, unless it broadcasts one of its values."""
        call, metas = self.program.instructions[members[-1]], self.program.metas
        own = self.reads[members[-1]].intersection(map(self.made.__getitem__, members))
        shapes = [metas[x].shape for x in own if x is not None]
        is_plain = always_equal(shapes, [metas[self.made[members[-1]]].shape] * len(shapes))
        is_plain = is_plain and Trait.ELEMENTWISE in call.op.traits
        return self.is_small(members) and (is_plain or self.region(members))

    def settled(self, positions: Iterable[int], tests: Sequence[Test]) -> Iterator[Group]:
        """The groups by the first test. One that is no loop is grouped again, by the next."""
        for members in self._grouped(positions, tests[0]):
            is_loop = len(members) == 1 or self.region(members)
            yield from [members] if is_loop else self.settled(members, tests[1:])

    def _grouped(self, positions: Iterable[int], accepts: Test) -> list[Group]:
        groups: dict[int, Group] = {}  # by their last positions
        outside: dict[int, set[int]] = {}  # the other calls that read each
        owners: dict[Any, int] = {}
        for last in positions:
            groups[last], outside[last] = (last,), self.readers[self.made[last]]
            is_fill = self.program.instructions[last].op.name == "full_like"
            makers = sorted({owners[x] for x in self.reads[last] if x in owners and not is_fill})
            # All at once, since one may have read another, and then one by one.
            for others in [makers] * (len(makers) > 1) + [[x] for x in reversed(makers)]:
                if all(x in groups for x in others):
                    wider = tuple(sorted(sum((groups[x] for x in others), groups[last])))
                    later = outside[last].union(*(outside[x] for x in others)).difference(wider)
                    if min(later, default=last) >= last and accepts(wider):
                        for each in others:
                            del groups[each]
                        groups[last], outside[last] = wider, later
            owners |= dict.fromkeys(map(self.made.__getitem__, groups[last]), last)
        return list(groups.values())


def _infer_shape(*_: TensorMeta, loop: Loop, results: Sequence[Any], **__: Any) -> Any:
    metas = [TensorMeta(x, loop.dtypes[k]) for x, k in zip(results, loop.outputs, strict=True)]
    return tuple(metas) if metas[1:] else metas[0]
