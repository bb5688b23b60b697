"""The table of Paddle's ops. Paddle passes many attributes as inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from placeops.program import Tensor
from placeops.registry import TensorMeta, require

from ..graph import Key, Node
from ..lowering.table import Table
from ..tracer import ModelTracer

ENTRIES = Table()
entry, one_to_one = ENTRIES.entry, ENTRIES.one_to_one

LAYOUTS = ("NC", "NCL", "NLC", "NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC")


def convert(
    types: Mapping[Key, TensorMeta | None], tracer: ModelTracer, node: Node, inputs: list[Any]
) -> Sequence[Any]:
    """Apply a node's entry, which returns a tuple for several outputs, or a list of tensors."""
    if not any(node.outputs):
        return ()
    results = ENTRIES.convert(tracer, node, inputs)
    for key, x in zip(node.outputs, results, strict=False):
        if key in types:
            _check_declared_type(x, types[key])
    return results


def _check_declared_type(x: Any, meta: TensorMeta | None) -> None:
    """Check the dtype. Paddle only guesses at a shape from unknown sizes, as in squeeze."""
    require(isinstance(x, Tensor if meta else list), "a list and a tensor are mixed up.")
    if meta:
        require(x.dtype == meta.dtype, f"it gives {x.dtype}, but the file says {meta.dtype}.")
