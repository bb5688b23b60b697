"""What a reader makes of a file: its nodes, in the file's own words, and how to convert each."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from placeops.program import Tensor
from placeops.registry import (
    Array,
    DType,
    InvalidArgumentError,
    NotFoundError,
    OutOfMemoryError,
    PlaceopsError,
    Shape,
    TensorMeta,
    reason_of,
    require,
)

from .tracer import ModelTracer, Request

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
    branches: tuple[Sequence["Node"], ...] = ()
    """The nodes that take its place if its one input is true, and those if it is false. They may
    read any earlier value, and each list must make this node's outputs."""
    dtypes: tuple[DType | None, ...] = ()
    """Those of its outputs, if the format states them."""
    stream: int | None = None
    """Which of a seed's random numbers it draws. By default, its outputs' keys decide."""

    def __str__(self) -> str:
        return f"node {text(self.name)} of kind {text(self.kind)}"


def every_node(nodes: Sequence[Node]) -> Iterator[Node]:
    """Those in branches too."""
    for node in nodes:
        yield node
        for branch in node.branches:
            yield from every_node(branch)


class AnyRank(NamedTuple):
    """In place of a TensorMeta, for an input whose rank the file leaves open."""

    dtype: DType
    shape: None = None


def type_text(meta: TensorMeta | AnyRank) -> str:
    return f"{meta.dtype}{'[...]' if meta.shape is None else list(meta.shape)}"


@dataclass(frozen=True)
class Graph:
    """A model as its file describes it. It must pickle, so `convert` cannot be a closure."""

    inputs: Mapping[str, tuple[Key, TensorMeta | AnyRank]]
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
    example_shapes: Mapping[str, Shape] = field(default_factory=dict)
    """The shapes that the inputs had when the model was exported, if the file has them."""

    def trace(
        self, tracer: ModelTracer, values: dict[Key, Any], pending: list[Node]
    ) -> list[Tensor]:
        """Pop nodes and add their results to `values`. A node that raises stays pending."""

        def value(key: Key | None) -> Any:
            if key is None:
                return None
            if key not in values:
                problem = f"the value {text(key)} is read before anything makes it."
                require(key in self.weights, problem)
                values[key] = tracer.weight(self.weights[key])
            return values[key]

        while pending:
            tracer.begin(node := pending[-1])
            try:
                inputs = list(map(value, node.inputs))
                if node.branches:
                    require(inputs[0].size == 1, "its condition must be one value.")
                    (condition,) = tracer.values_of(inputs[0])
                    pending[-1:] = reversed(node.branches[not condition])
                    continue
                results = self.convert(tracer, node, inputs)
                if any(key is not None for key in node.outputs[len(results) :]):
                    raise NotFoundError(f"only its first {len(results)} outputs are implemented.")
            except (Request, OutOfMemoryError):
                raise
            except Exception as error:  # a file may give a node anything
                kind = type(error) if isinstance(error, PlaceopsError) else InvalidArgumentError
                raise kind(f"{node}: {reason_of(error)}") from error
            values |= {k: x for k, x in zip(node.outputs, results, strict=False) if k is not None}
            pending.pop()
        return list(map(value, self.outputs.values()))
