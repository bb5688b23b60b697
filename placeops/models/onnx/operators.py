"""Imports every converter, and applies the right one to a node."""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, get_args, get_origin

from placeops.program import Tensor

from ..graph import Node, text
from ..tracer import ModelTracer
from . import attention, elementwise, layers, movement, reductions, resize, windows  # noqa: F401
from .common import OPERATORS, Call

__all__ = ["OPERATORS", "OPSET", "convert", "refused_attributes"]

OPSET = "@opset"
"""The attribute that holds a node's opset. A function may have another opset than the graph."""


def convert(tracer: ModelTracer, node: Node, inputs: list[Any]) -> Sequence[Any]:
    attrs = {name.lower(): value for name, value in node.attrs.items()}
    made = OPERATORS[node.kind](Call(tracer, node, attrs.pop(OPSET)), *inputs, **attrs)
    return [made] if isinstance(made, Tensor) else made


def refused_attributes(kind: str, attrs: Mapping[str, Any]) -> Iterator[str]:
    for name, value in attrs.items():
        if (parameter := _parameters(kind).get(name.lower())) is None:
            yield f"the attribute {name}"
        elif get_origin(hint := parameter.annotation) is Literal and value not in get_args(hint):
            yield f"{name}={text(value) if isinstance(value, str) else value}"


@functools.cache
def _parameters(kind: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(OPERATORS[kind]).parameters
