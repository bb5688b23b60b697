"""Finds an operator that a file spells in pieces, where the pieces would lose accuracy or time."""

import itertools
import math
from collections.abc import Mapping, Sequence

from placeops.registry import Array

from ..graph import Key, Node
from .operators import OPSET


def with_log_softmax(nodes: Sequence[Node], weights: Mapping[Key, Array]) -> list[Node]:
    """x - log(sum(exp(x))) rounds a sum near 1, so the likeliest class would get exactly 0.

    The pieces stay for any other reader, and tracing drops those that have none.
    """
    makers = {key: node for node in nodes for key in node.outputs}

    def maker(node: Node | None, position: int, kind: str) -> Node | None:
        found = node and makers.get(node.inputs[position])
        return found if found and found.kind == kind else None

    def fused(node: Node) -> Node:
        total = maker(maker(node, 1, "Log"), 0, "ReduceSum") if node.kind == "Sub" else None
        exp = maker(total, 0, "Exp")
        if not (total and exp and exp.inputs == node.inputs[:1] and total.attrs.get("keepdims", 1)):
            return node
        given = weights.get(total.inputs[1]) if len(total.inputs) > 1 else None
        axes = total.attrs.get("axes", ()) if given is None else given.ravel()[:2].tolist()
        if len(axes) != 1:
            return node
        return Node("LogSoftmax", node.name, exp.inputs, node.outputs, {"axis": axes[0], OPSET: 13})

    return [fused(node) for node in nodes]


def with_gelu(nodes: Sequence[Node], weights: Mapping[Key, Array]) -> list[Node]:
    """x * (1 + erf(x / sqrt(2))) * 0.5, with its factors in any order."""
    makers: dict[Key | None, Node] = {key: x for x in nodes for key in x.outputs if key is not None}

    def inputs(key: Key | None, kind: str) -> tuple[Key | None, ...]:
        return makers[key].inputs if key in makers and makers[key].kind == kind else ()

    def equals(key: Key | None, number: float) -> bool:
        value = weights.get(key)
        return value is not None and not value.ndim and math.isclose(value, number, rel_tol=1e-7)

    def is_gate(key: Key | None, x: Key | None) -> bool:
        for erf, one in itertools.permutations(inputs(key, "Add"), 2):
            for quotient in inputs(erf, "Erf"):
                pair = inputs(quotient, "Div")
                if pair[:1] == (x,) and equals(pair[1], math.sqrt(2)) and equals(one, 1):
                    return True
        return False

    def fused(node: Node) -> Node:
        for product, other in itertools.permutations(node.inputs if node.kind == "Mul" else (), 2):
            for x, gate, half in itertools.permutations((*inputs(product, "Mul"), other), 3):
                if equals(half, 0.5) and is_gate(gate, x):
                    return Node("Gelu", node.name, (x,), node.outputs, {OPSET: 20})
        return node

    return [fused(node) for node in nodes]
