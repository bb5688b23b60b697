"""Recognises a decomposed LogSoftmax. This is for accuracy, so `optimize=False` leaves it on."""

from collections.abc import Mapping, Sequence

from placeops.registry import Array

from ..graph import Key, Node


def fuse_log_softmax(nodes: Sequence[Node], weights: Mapping[Key, Array]) -> list[Node]:
    """Replace x - log(sum(exp(x))), in which the likeliest class would round to exactly 0.

    The other nodes stay in case something else reads them, and tracing drops them if nothing does.
    """
    producers = {key: node for node in nodes for key in node.outputs}

    def producer(node: Node | None, position: int, kind: str) -> Node | None:
        found = node and producers.get(node.inputs[position])
        return found if found and found.kind == kind else None

    def fused(node: Node) -> Node:
        total = producer(producer(node, 1, "Log"), 0, "ReduceSum") if node.kind == "Sub" else None
        exp = producer(total, 0, "Exp")
        if not (total and exp and exp.inputs == node.inputs[:1] and total.attrs.get("keepdims", 1)):
            return node
        given = weights.get(total.inputs[1]) if len(total.inputs) > 1 else None
        axes = total.attrs.get("axes", ()) if given is None else given.ravel()[:2].tolist()
        if len(axes) != 1:
            return node
        return Node("LogSoftmax", node.name, exp.inputs, node.outputs, {"axis": axes[0]}, 13)

    return [fused(node) for node in nodes]
