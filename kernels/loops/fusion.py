"""The pass that merges a Program's calls of generated kernels into loops.

Each call in turn tries to join the groups that make its inputs. A group runs where its last call
stood, so it can grow only until some other call has read one of its results.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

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

from .calls import FUSED, PRODUCTS, VIEWS
from .ir import REDUCTIONS, Loop, Nest
from .regions import NotOneLoopError, nest_of_calls

_MOST_CALLS = 64


def _is_candidate(op: OpDef) -> bool:
    names = (*VIEWS, *REDUCTIONS, *PRODUCTS, "full_like", "reshape")
    return op.builtin and (Trait.ELEMENTWISE in op.traits or op.name in names)


def moves_rows(call: Instruction) -> bool:
    """Is it neither a product nor a transpose of the last axis? Those have faster kernels of
    their own on cpu and gpu, which move tiles."""
    perm = call.attrs.get("perm", ())
    return call.op.name not in PRODUCTS and (not perm or perm[-1] == len(perm) - 1)


def fuse(
    program: Program, place: Place, fused: Any, joins: Callable[[Instruction, Kernel], bool]
) -> Program:
    """`fused` is the place's kernel for a region, and `joins` says which calls a region may have.

    Elementwise results keep their bits. A call with options of its own stays as it is.
    """
    calls, kernels = program.instructions, kernels_of(program, place, _is_candidate)
    bases: dict[Any, int] = {}
    reshapes: dict[Any, Instruction] = {}
    fusible = set()
    for position, (call, kernel) in enumerate(zip(calls, kernels, strict=True)):
        metas = program.metas_of(call.inputs + call.outputs)
        if not kernel or any(call.options().values()) or not all(metas) or not joins(call, kernel):
            continue
        if call.op.name == "reshape":  # which is no work, but another name for an array
            bases[call.outputs[0]] = bases.get(call.inputs[0], call.inputs[0])
            reshapes[call.outputs[0]] = call
        elif all(x and 0 not in size_hint(x.shape) for x in metas):
            fusible.add(position)

    readers = collections.defaultdict(set)
    for position, values in enumerate([*(x.inputs for x in calls), program.outputs]):
        if position == len(calls) or calls[position].outputs[0] not in reshapes:
            for value in values:
                readers[bases.get(value, value)].add(position)

    def region(members: list[int]) -> Instruction:
        outside = {
            calls[x].outputs[0]: readers[calls[x].outputs[0]].difference(members) for x in members
        }
        if len(members) > _MOST_CALLS or any(
            x < members[-1] for own in outside.values() for x in own
        ):
            raise NotOneLoopError
        outputs = [value for value, own in outside.items() if own] or list(outside)[-1:]
        nest, inputs = nest_of_calls(program, [calls[x] for x in members], bases, outputs)
        return _instruction(program, calls[members[-1]], nest, inputs, outputs, place, fused)

    groups: dict[int, list[int]] = {}  # by their last positions
    owners: dict[Any, int] = {}
    merged = dict(enumerate(calls))
    for position in sorted(fusible):
        call, members = calls[position], [position]
        read = (bases.get(x, x) for x in call.inputs if call.op.name != "full_like")
        for lasts in _attempts(sorted({owners[x] for x in read if x in owners}, reverse=True)):
            if all(x in groups for x in lasts):
                with contextlib.suppress(NotOneLoopError):
                    wider = sorted([*members, *(x for last in lasts for x in groups[last])])
                    merged[position], members = region(wider), wider
                    for last in lasts:
                        del groups[last], merged[last]
        groups[position] = members
        owners |= dict.fromkeys((calls[x].outputs[0] for x in members), position)

    result: list[Instruction] = []

    def restore_reshapes(values: Sequence[int | None]) -> None:
        for value in values:
            if reshape := reshapes.pop(value, None):
                result.append(reshape._replace(inputs=(bases[value],)))

    for call in merged.values():
        if call.outputs[0] not in bases:
            restore_reshapes(call.inputs)
            result.append(call)
    restore_reshapes(program.outputs)
    return replace(program, instructions=tuple(result))


def _attempts(groups: list[int]) -> Iterator[list[int]]:
    """All at once, since one may have read another, and then one by one."""
    yield from [groups] * (len(groups) > 1)
    yield from ([each] for each in groups)


def _instruction(
    program: Program,
    last: Instruction,
    nest: Nest,
    inputs: Sequence[int],
    outputs: Sequence[Any],
    place: Place,
    function: Any,
) -> Instruction:
    op, dtype = _fused_op(len(inputs), len(outputs)), program.metas[inputs[0]].dtype.name
    attrs = nest._asdict() | {"views": tuple(map(tuple, nest.views))}  # plain, for its symbols
    attrs["results"] = tuple(program.metas[x].shape for x in outputs)
    kernel = Kernel(FUSED, place.device, dtype, "generated", 0, function, builtin=True)
    return last._replace(
        op=op, inputs=tuple(inputs), attrs=attrs, outputs=tuple(outputs), kernel=kernel
    )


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
