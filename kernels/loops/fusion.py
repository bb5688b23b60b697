"""The pass that merges a Program's calls of generated kernels into loops.

Each call in turn tries to join the groups that make its inputs. A group runs where its last call
stood, so it can grow only until some other call has read one of its results.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from placeops.opdefs import PRIMITIVES
from placeops.program import Instruction, Program, kernels_of
from placeops.registry import (
    ANY,
    DTYPES,
    Input,
    Kernel,
    OpDef,
    Output,
    Place,
    TensorMeta,
    Trait,
    size_hint,
)

from .calls import FUSED, PRODUCTS
from .ir import Loop
from .regions import MOST_OPERANDS, NotOneLoopError, nest_of_calls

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
    calls: Sequence[Any] = program.instructions
    bases: dict[Any, int] = {}  # a reshape is no work, but another name for an array
    reshapes, fusible = {}, []
    for position, kernel in enumerate(
        kernels_of(program, place, lambda x: x.full_name in _CANDIDATES)
    ):
        call = calls[position]
        metas = program.metas_of(call.inputs + call.outputs)
        if kernel and all(metas) and not any(call.options().values()) and joins(call, kernel):
            if call.op.name == "reshape":
                bases[call.outputs[0]] = bases.get(call.inputs[0], call.inputs[0])
                reshapes[call.outputs[0]] = call
            elif all(x and 0 not in size_hint(x.shape) for x in metas):
                fusible.append(position)
    made = [call.outputs[0] for call in calls]
    reads = [
        {bases.get(x, x) for x in own} for own in (*(x.inputs for x in calls), program.outputs)
    ]
    readers = collections.defaultdict(set)
    for position, values in enumerate(reads):
        for value in () if position < len(calls) and made[position] in bases else values:
            readers[value].add(position)
    last_readers = [max(readers[value], default=0) for value in made]

    @functools.cache
    def region(members: tuple[int, ...]) -> Instruction | None:
        outputs = [made[x] for x in members if not readers[made[x]].issubset(members)]
        outputs = outputs or [made[members[-1]]]
        try:
            nest, inputs = nest_of_calls(program, [calls[x] for x in members], bases, outputs)
        except NotOneLoopError:
            return None
        attrs = nest._asdict() | {"views": tuple(map(tuple, nest.views))}  # plain, for its symbols
        attrs["results"] = tuple(program.metas[x].shape for x in outputs)
        dtype, op = program.metas[inputs[0]].dtype.name, _fused_op(len(inputs), len(outputs))
        kernel = Kernel(FUSED, place.device, dtype, "generated", 0, fused, builtin=True)
        return Instruction(
            op, (*inputs,), attrs, (*outputs,), source=calls[members[-1]].source, kernel=kernel
        )

    def grouped(
        positions: Iterable[int], accepts: Callable[[tuple[int, ...]], Any]
    ) -> list[tuple[int, ...]]:
        groups: dict[int, tuple[int, ...]] = {}  # by their last positions
        outside: dict[int, set[int]] = {}  # the other calls that read each
        owners: dict[Any, int] = {}
        for last in positions:
            groups[last], outside[last] = (last,), readers[made[last]]
            read = () if calls[last].op.name == "full_like" else reads[last]
            makers = sorted({owners[x] for x in read if x in owners}, reverse=True)
            # All at once, since one may have read another, and then one by one.
            for others in [makers] * (len(makers) > 1) + [[x] for x in makers]:
                if all(x in groups for x in others):
                    wider = tuple(sorted(x for own in (last, *others) for x in groups[own]))
                    later = outside[last].union(*(outside[x] for x in others)).difference(wider)
                    if min(later, default=last) >= last and accepts(wider):
                        owners |= {made[x]: last for own in others for x in groups.pop(own)}
                        groups[last], outside[last] = wider, later
            owners[made[last]] = last
        return list(groups.values())

    def is_small(members: tuple[int, ...]) -> bool:
        read = (
            set().union(*map(reads.__getitem__, members)).difference(map(made.__getitem__, members))
        )
        stored = sum(map(members[-1].__lt__, map(last_readers.__getitem__, members)))
        return len(members) <= _MOST_CALLS and len(read) + stored <= MOST_OPERANDS

    # Most groups are one loop as they stand, which spares trying each of their calls in turn.
    merged = dict(enumerate(calls))
    for hopeful in grouped(fusible, is_small):
        for members in (
            [hopeful] if len(hopeful) == 1 or region(hopeful) else grouped(hopeful, region)
        ):
            for position in members[:-1]:
                merged[members[-1]] = region(members)
                del merged[position]
    result: list[Instruction] = []
    for call in [*(x for x in merged.values() if x.outputs[0] not in bases), None]:
        needed = [
            x for x in dict.fromkeys(call.inputs if call else program.outputs) if x in reshapes
        ]
        result += [reshapes.pop(x)._replace(inputs=(bases[x],)) for x in needed] + [call] * bool(
            call
        )
    return replace(program, instructions=tuple(result))


def _infer_shape(*_: TensorMeta, loop: Loop, results: Sequence[Any], **__: Any) -> Any:
    metas = [TensorMeta(x, loop.dtypes[k]) for x, k in zip(results, loop.outputs, strict=True)]
    return tuple(metas) if metas[1:] else metas[0]


@functools.cache
def _fused_op(inputs: int, outputs: int) -> OpDef:
    """It is not in the table, so only `fuse` makes calls of it."""
    return OpDef(
        name=FUSED,
        doc="The outputs of a loop.",
        inputs=tuple(Input(f"x{k}", dtype=ANY) for k in range(inputs)),
        attrs=(),
        outputs=tuple(Output(f"out{k}", dtype=ANY) for k in range(outputs)),
        dtypes=tuple(DTYPES),
        key="x0",
        infer_shape=_infer_shape,
        traits=Trait.PURE,
    )
