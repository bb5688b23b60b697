"""The table of ONNX's operators. One of another domain has a kind such as `com.microsoft.Gelu`."""

from collections.abc import Sequence
from typing import Any

from placeops.registry import DTYPES

from ..graph import Node
from ..lowering.table import Table
from ..tracer import ModelTracer

ENTRIES = Table()
entry, one_to_one = ENTRIES.entry, ENTRIES.one_to_one

ELEMENT_TYPES = {x.onnx: name for name, x in DTYPES.items() if x.kind != "complex"}
"""The supported dtypes, by their numbers in TensorProto."""


def convert(tracer: ModelTracer, node: Node, inputs: list[Any]) -> Sequence[Any]:
    """A function pickles by its name, where the table's method would take the table with it."""
    return ENTRIES.convert(tracer, node, inputs)
