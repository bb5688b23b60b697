"""Chains of elementwise primitives, and how a replay's steps are merged into them."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from placeops.program import Program, Step
from placeops.registry import TensorMeta

_LONGEST = 31
"""With up to two more inputs for each op, a chain's arrays fit `pointers.MAX_ARRAYS`."""


class Node(NamedTuple):
    """One op. Values are numbered through the chain's inputs, and then through its nodes."""

    op: str
    operands: tuple[int, ...]
    out: TensorMeta


def fuse_chains(program: Program, steps: Sequence[Step]) -> list[Step]:
    """Merge each tree of tuned elementwise steps into one pass. The results keep their bits.

    A step joins the chain that alone reads its result, unless that would broadcast the result and
    so compute it many times.
    """
    readers = collections.defaultdict(set)
    for value in program.outputs:
        readers[value].add(len(steps))
    chains: dict[int, list[Step]] = {}  # by the position of their last step
    for position, step in reversed(list(enumerate(steps))):
        node, last = _node_of(step), position
        if node and len(own := readers[step.outputs[0]]) == 1 and (reader := min(own)) in chains:
            root = _node_of(steps[reader])
            if root and root.out.size == node.out.size and len(chains[reader]) < _LONGEST:
                last = reader
        chains.setdefault(last, []).insert(0, step)
        for value in step.inputs:
            readers[value].add(last)
    return [_merged(program, chains[last]) for last in sorted(chains)]


def _node_of(step: Step) -> Node | None:
    return getattr(step.function, "node", None)


def _merged(program: Program, steps: Sequence[Step]) -> Step:
    if len(steps) == 1:
        return steps[0]
    from .elementwise import stage_chain

    made = [step.outputs[0] for step in steps]
    inputs = tuple(dict.fromkeys(x for step in steps for x in step.inputs if x not in made))
    number = (*inputs, *made).index
    nodes = [
        node._replace(operands=tuple(map(number, step.inputs)))
        for step in steps
        if (node := _node_of(step))
    ]
    function = stage_chain([meta for meta in program.metas_of(inputs) if meta], nodes)
    return steps[-1]._replace(function=function, inputs=inputs)
