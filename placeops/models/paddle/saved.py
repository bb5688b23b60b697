"""What the readers of Paddle's two formats make of a program, before any weight is read."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from placeops.registry import NotFoundError, TensorMeta, listed, require
from placeops.registry.internal import brief

from ..graph import Key, Node, every_node, text
from ..tracer import ModelTracer
from . import entries

MAX_OPS = 100_000
MAX_LISTED = 200

# The later outputs of these are for the gradient, such as a mask or a mean, and are not computed.
_FIRST_OUTPUT_ONLY = {
    *("batch_norm", "batch_norm_", "sync_batch_norm_", "layer_norm", "instance_norm"),
    *("group_norm", "rms_norm", "dropout", "rrelu", "eigvalsh", "einsum"),
}
# Attributes with too many supported values for an entry to list.
_IS_SUPPORTED: dict[tuple[str, str], Callable[[Any, Mapping[str, Any]], bool]] = {
    # Paddle counts the patches as if the paddings were even.
    ("fold", "paddings"): lambda x, _: isinstance(x, list) and x[:2] == x[2:],
    ("rnn", "dropout_prob"): lambda x, attrs: not x or bool(attrs.get("is_test")),
    **dict.fromkeys(
        [("fractional_max_pool2d", "random_u"), ("fractional_max_pool3d", "random_u")],
        lambda x, _: isinstance(x, float) and 0 < x < 1,  # at 0, each call draws new windows
    ),
}


def check_op_count(count: int) -> None:
    require(count <= MAX_OPS, f"it has {count:,} ops or more; the limit is {MAX_OPS:,}.")


def _without_unread_outputs(nodes: Sequence[Node], read: Collection[Key]) -> list[Node]:
    """Ops have by-products, such as dropout's mask, that nothing reads."""
    return [
        node._replace(
            outputs=tuple(key if key in read else None for key in node.outputs),
            branches=tuple(_without_unread_outputs(each, read) for each in node.branches),
        )
        for node in nodes
    ]


def _refusals(node: Node) -> Iterator[str]:
    if not node.branches:
        yield from entries.ENTRIES.refusals(node)
    for name, value in node.attrs.items():
        is_supported = _IS_SUPPORTED.get((node.kind, name))
        if is_supported and not is_supported(value, node.attrs):
            yield f"{text(node.kind)} with {name}={brief(value)}"
    if node.kind in _FIRST_OUTPUT_ONLY and any(node.outputs[1:]):
        yield f"{text(node.kind)} with more than its first output"


def convert(
    types: Mapping[Key, TensorMeta | None],
    ranked: Collection[Key],
    tracer: ModelTracer,
    node: Node,
    inputs: list[Any],
) -> Sequence[Any]:
    results = entries.convert(types, tracer, node, inputs)
    for key, x in zip(node.outputs, results, strict=False):
        if key in ranked and (meta := types[key]):
            require(x.ndim == meta.ndim, f"it gives {x.ndim} axes, but the file says {meta.ndim}.")
    return results


class SavedProgram:
    def __init__(self) -> None:
        self.inputs: dict[str, tuple[Key, TensorMeta]] = {}
        self.outputs: dict[str, Key] = {}
        self.parameters: dict[str, TensorMeta] = {}
        self.weights: dict[Key, str] = {}
        self.nodes: list[Node] = []
        self.types: dict[Key, TensorMeta | None] = {}
        """What the file declares, which a trace checks. None is a list of tensors."""
        self.ranked: set[Key] = set()
        """The values whose declared rank the reader has relied on."""
        self._input_columns: dict[str, int] = {}
        self._output_columns: dict[str, int] = {}
        self._refused: set[str] = set()

    def add_parameter(self, name: str, key: Key, meta: TensorMeta) -> None:
        require(-1 not in meta.shape, f"the parameter {text(name)} has an unknown size.")
        known = self.parameters.setdefault(name, meta)
        require(known == meta, f"two parameters are named {text(name)}.")
        self.weights[key] = name

    def add_input(self, name: str, key: Key, meta: TensorMeta, column: int = 0) -> None:
        require(name not in self.inputs, f"two inputs are named {text(name)}.")
        self.inputs[name], self._input_columns[name] = (key, meta), column

    def add_output(self, name: str, key: Key, column: int) -> None:
        require(self.outputs.setdefault(name, key) == key, f"two outputs are named {text(name)}.")
        self._output_columns.setdefault(name, column)

    def refuse(self, cause: str) -> None:
        """Reading goes on, so that `finish` can name every cause."""
        self._refused.add(cause)

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Take a NotFoundError as one more cause."""
        try:
            yield
        except NotFoundError as error:
            self.refuse(str(error))

    def refuse_change(self, parameter: str) -> None:
        self.refuse(f"a change to the parameter {text(parameter)}")

    def finish(self) -> None:
        read = {key for node in every_node(self.nodes) for key in node.inputs}
        self.nodes = _without_unread_outputs(self.nodes, {*read, *self.outputs.values()})
        if causes := self._refused.union(*map(_refusals, every_node(self.nodes))):
            raise NotFoundError(f"these are not supported:\n{listed(sorted(causes), MAX_LISTED)}.")
        require(self.outputs, "it has no outputs.\nSave the layer with paddle.jit.save.")
        self.inputs = dict(sorted(self.inputs.items(), key=lambda x: self._input_columns[x[0]]))
        self.outputs = dict(sorted(self.outputs.items(), key=lambda x: self._output_columns[x[0]]))
