"""Chains of elementwise primitives, and the pass that merges a Program's calls into them."""

import collections
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from placeops.program import Instruction, Program, kernels_of
from placeops.registry import (
    ANY,
    Input,
    Kernel,
    OpDef,
    Output,
    Place,
    Shape,
    TensorMeta,
    Trait,
    always_equal,
    broadcast_shapes,
)

from . import DTYPES, KERNELS

_LONGEST = 31
"""With up to two more inputs for each op, a chain's arrays fit `pointers.MAX_ARRAYS`."""
_KERNEL = f"{__package__}.elementwise:chain"


class Node(NamedTuple):
    """One op. Values are numbered through the chain's inputs, and then through its nodes."""

    op: str
    operands: tuple[int, ...]
    dtype: str
    """That of its result."""


def fuse_chains(program: Program, place: Place) -> Program:
    """Merge each tree of tuned elementwise calls into one. The results keep their bits.

    A call joins the chain that alone reads its result, unless that would broadcast the result and
    so compute it many times.
    """
    calls, kernels = program.instructions, kernels_of(program, place, _is_elementwise)
    shapes = {  # of the calls that may be merged, by their position
        position: program.metas[each.outputs[0]].shape
        for position, (each, kernel) in enumerate(zip(calls, kernels, strict=True))
        if kernel and kernel.function == KERNELS.get(each.op.name)
        if each.outputs[0] is not None and not any(each.options().values())
    }
    readers = collections.defaultdict(set)
    for value in program.outputs:
        readers[value].add(len(calls))
    chains: dict[int, list[Instruction]] = {}  # by the position of their last call
    for position, each in reversed(list(enumerate(calls))):
        last = position
        if position in shapes and len(own := readers[each.outputs[0]]) == 1:
            (reader,) = own
            is_open = reader in shapes and len(chains[reader]) < _LONGEST
            if is_open and _fills(shapes[position], shapes[reader]):
                last = reader
        chains.setdefault(last, []).insert(0, each)
        for value in each.inputs:
            readers[value].add(last)
    merged = (_merged(program, chains[last], place) for last in sorted(chains))
    return replace(program, instructions=tuple(merged))


def _is_elementwise(op: OpDef) -> bool:
    return Trait.ELEMENTWISE in op.traits


def _fills(shape: Shape, whole: Shape) -> bool:
    """Does it broadcast to `whole` with no element repeated, whatever the symbols' values?"""
    return always_equal((1,) * (len(whole) - len(shape)) + shape, whole)


def _merged(program: Program, calls: Sequence[Instruction], place: Place) -> Instruction:
    if len(calls) == 1:
        return calls[0]
    made = tuple(each.outputs[0] for each in calls)
    inputs = tuple(dict.fromkeys(x for each in calls for x in each.inputs if x not in made))
    number = (*inputs, *made).index
    dtypes = [meta.dtype.name for meta in program.metas_of(inputs + made) if meta]
    nodes = tuple(
        Node(each.op.name, tuple(map(number, each.inputs)), dtype)
        for each, dtype in zip(calls, dtypes[len(inputs) :], strict=True)
    )
    op = _chain_op(len(inputs))
    kernel = Kernel(op.name, place.device, dtypes[0], "tuned", 0, _KERNEL, builtin=True)
    return calls[-1]._replace(op=op, inputs=inputs, attrs={"nodes": nodes}, kernel=kernel)


def _infer_shape(*inputs: TensorMeta, nodes: Sequence[Node]) -> TensorMeta:
    return TensorMeta(broadcast_shapes(*(x.shape for x in inputs)), nodes[-1].dtype)


@functools.cache
def _chain_op(arity: int) -> OpDef:
    """It is not in the table, so only `fuse_chains` makes calls of it."""
    return OpDef(
        name="elementwise_chain",
        doc="The last of the `nodes`, computed in one pass over the inputs.",
        inputs=tuple(Input(f"x{k}", dtype=ANY) for k in range(arity)),
        attrs=(),
        outputs=(Output("out", dtype=ANY),),
        dtypes=DTYPES["cast"],
        key="x0",
        infer_shape=_infer_shape,
        traits=Trait.PURE | Trait.ELEMENTWISE,
    )
