"""What a reader makes of a file: its nodes, in the file's own words, and how to convert each."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from placeops.program import Tensor
from placeops.registry import (
    Array,
    InvalidArgumentError,
    NotFoundError,
    OutOfMemoryError,
    PlaceopsError,
    TensorMeta,
    reason_of,
)

from .tracer import ModelTracer, NeedsValues

Key: TypeAlias = Hashable
"""The file's name or number for a value."""


def text(name: object) -> str:
    """A name from a file, quoted, on one line and with no control character."""
    whole = str(name)
    return repr(whole if len(whole) <= 120 else f"{whole[:40]}...{whole[-77:]}")


class Node(NamedTuple):
    kind: str
    name: str
    inputs: tuple[Key | None, ...]
    outputs: tuple[Key | None, ...]
    attrs: Mapping[str, Any]
    opset: int = 0
    """The version of the format's operators."""

    def __str__(self) -> str:
        return f"node {text(self.name)} of kind {text(self.kind)}"


@dataclass(frozen=True)
class Graph:
    """A model as its file describes it. It must pickle, so `convert` cannot be a closure."""

    inputs: Mapping[str, tuple[Key, TensorMeta]]
    """The key, shape and dtype of each input, by name. A size of -1 may change between calls."""
    outputs: Mapping[str, Key]
    weights: Mapping[Key, Array]
    nodes: Sequence[Node]
    convert: Callable[[ModelTracer, Node, list[Any]], Sequence[Any]]
    """Traces one node. It takes a Tensor or None for each input, and returns the outputs."""
    size_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Maps an input to the file's name for each of its sizes, which may be an empty string."""
    weight_keys: Mapping[str, Key] = field(default_factory=dict)
    """The key of each weight that a user may read and replace, by its name in the file."""

    def trace(self, tracer: ModelTracer, given: Mapping[Key, Tensor]) -> list[Tensor]:
        """`given` has the inputs, and any tensors that stand in for weights."""
        values: dict[Key, Any] = {
            k: tracer.weight(given.get(k, x)) for k, x in self.weights.items()
        }
        values |= given
        for node in self.nodes:
            tracer.begin(node)
            try:
                results = self.convert(tracer, node, [_value(values, key) for key in node.inputs])
                if any(key is not None for key in node.outputs[len(results) :]):
                    raise NotFoundError(f"only its first {len(results)} outputs are implemented.")
            except (NeedsValues, OutOfMemoryError):
                raise
            except Exception as error:  # a file may give a node anything
                kind = type(error) if isinstance(error, PlaceopsError) else InvalidArgumentError
                raise kind(f"{node}: {reason_of(error)}") from error
            values |= dict(zip(node.outputs, results, strict=False))
        return [_value(values, key) for key in self.outputs.values()]


def _value(values: Mapping[Key, Any], key: Key | None) -> Any:
    if key is not None and key not in values:
        raise InvalidArgumentError(f"the value {text(key)} is read before anything makes it.")
    return None if key is None else values[key]
