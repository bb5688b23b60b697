"""Our ops and the user's in a stored program, whose entries are made when torch is told of them."""

import contextlib
import importlib
import re
from collections.abc import Sequence
from typing import Any

from placeops.registry import PlaceopsError, delay_fork, get_op, list_ops

from ..aten import entries
from ..graph import Node
from ..tracer import ModelTracer


def define(name: str) -> None:
    """Define the torch op of this name, which ends in the length of each of the op's lists."""
    with delay_fork():
        torch_op = importlib.import_module("placeops.interop.torch").torch_op
    stem = name if name in list_ops() else re.sub(r"(_[0-9]{1,4})+$", "", name)
    with contextlib.suppress(PlaceopsError, ValueError):  # it is then refused, as any other is
        op, lengths = get_op(stem), map(int, name.removeprefix(stem).split("_")[1:])
        lists = {x.name.removesuffix("_grad") for x in (*op.inputs, *op.outputs) if x.variadic}
        torch_op(op, **dict(zip(sorted(lists), lengths, strict=True)))


def convert(tracer: ModelTracer, node: Node, inputs: list[Any]) -> Sequence[Any]:
    if node.kind not in entries.ENTRIES:  # another process pickled the Model
        define(node.kind.partition(".")[2])
    return entries.convert(tracer, node, inputs)
