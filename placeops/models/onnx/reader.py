"""Turns a ModelProto into a Graph. It inlines functions, and lists all that is unsupported."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, defs

from placeops.program.storage import frozen
from placeops.registry import (
    UNKNOWN,
    Array,
    InvalidArgumentError,
    NotFoundError,
    PlaceopsError,
    TensorMeta,
    is_inexact,
    listed,
    reason_of,
    require,
)

from ..graph import Graph, Key, Node, text
from .entries import ENTRIES, convert
from .patterns import fuse_log_softmax
from .tensors import MAX_RANK, TensorReader, dtype_of

OLDEST_OPSET, NEWEST_OPSET = 11, 29
_TAKE_SETTINGS = ("Dropout", "Pad", "Resize")
"""Their later inputs are no weights, even where they are floats."""
MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit
MAX_NODES = 250_000
MAX_FUNCTION_DEPTH = 32
MAX_LISTED = 100
_CONTROL_FLOW = {"If", "Loop", "Scan", "SequenceMap"}
_LIST_FIELDS = {
    AttributeProto.INTS: "ints",
    AttributeProto.FLOATS: "floats",
    AttributeProto.STRINGS: "strings",
}


class _Attribute(NamedTuple):
    type: int
    value: Any
    reference: str = ""
    """ONNX's ref_attr_name: in a function's body, the caller's attribute that gives the value."""


class _DecodedNode(NamedTuple):
    """A NodeProto, decoded once however often the function that has it is called."""

    domain: str
    kind: str
    overload: str
    opset: int | None
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, _Attribute]


class _Function(NamedTuple):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    defaults: Mapping[str, _Attribute]
    body: Sequence[_DecodedNode]


def read_graph(path: Path) -> Graph:
    try:
        return _Reader(path.parent).graph(_parse(path))
    except OSError:
        raise
    except Exception as error:  # protobuf and NumPy have their own, for what a file may hold
        is_ours = isinstance(error, PlaceopsError)
        kind = type(error) if is_ours else InvalidArgumentError
        reason = error if is_ours else f"it is not a valid ONNX model.\n{reason_of(error)}"
        raise kind(f"cannot load {text(path)}: {reason}") from error


def _parse(path: Path) -> onnx.ModelProto:
    size = path.stat().st_size
    require(path.is_file(), "it is not a regular file.")
    require(
        size <= MAX_FILE_BYTES,
        f"it has {size:,} bytes, and the limit is 2 GiB.\nSave its weights as external data.",
    )
    data = path.read_bytes()
    require(
        not data.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"PK\x03\x04")),
        "it is a pickle or a zip archive, which is never opened.\nExport the model to ONNX.",
    )
    model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    require(model.graph.output, "it has no graph with outputs, so it is not a whole ONNX model.")
    names = [each.name for each in (*model.graph.input, *model.graph.output)]
    require(all(isinstance(x, str) for x in names), "an input's or output's name is not UTF-8.")
    require(model.opset_import, "it names no opset, so it is not a whole ONNX model.")
    return model


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


@functools.lru_cache(maxsize=1024)
def _schema(kind: str, opset: int) -> Any:
    try:
        return defs.get_schema(kind, opset)
    except (defs.SchemaError, TypeError):
        return None


class _Reader:
    def __init__(self, folder: Path) -> None:
        self._tensor = TensorReader(folder)
        self._functions: dict[tuple[str, str, str], _Function] = {}
        self._schema_functions: dict[tuple[str, int], _Function] = {}
        self._weights: dict[Key, Array] = {}
        self._literals: dict[tuple[str, int], tuple[Any, Array]] = {}
        """All calls of a function share a Constant's array. The value is kept to pin its id."""
        self._nodes: list[Node] = []
        self._unsupported: dict[str, None] = {}
        self._keys = itertools.count()

    def graph(self, model: onnx.ModelProto) -> Graph:
        graph = model.graph
        stated = len(graph.node) + sum(1 + len(each.node) for each in model.functions)
        _check_node_count(stated)
        for each in model.functions:
            self._functions[_domain(each.domain), each.name, each.overload] = self._function(each)
        body = self._decode_nodes(graph.node, model.opset_import)
        _check_node_count(self._inlined_size(body, 0, {}))

        scope: dict[str, Key | None] = {}
        for tensor in graph.initializer:
            self._weights[self._define(scope, tensor.name)] = self._array(tensor)
        for sparse in graph.sparse_initializer:
            self._define(scope, sparse.values.name)
            self._refuse("sparse initializers")
        # Older exporters list every weight as an input too.
        given = [each for each in graph.input if each.name not in scope]
        inputs = {each.name: (self._define(scope, each.name), self._meta(each)) for each in given}
        self._inline(body, scope, {}, 0)
        outputs = {each.name: _look_up(scope, each.name) for each in graph.output}
        if self._unsupported:
            names = listed(sorted(self._unsupported), MAX_LISTED)
            raise NotFoundError(f"it uses what is not implemented:\n{names}.")
        nodes = fuse_log_softmax(self._nodes, self._weights)
        names_of = {x.name: [dim.dim_param for dim in x.type.tensor_type.shape.dim] for x in given}
        settings = {x for node in nodes if node.kind in _TAKE_SETTINGS for x in node.inputs[1:]}
        floats = {
            name: key
            for name, key in scope.items()
            if key in self._weights and key not in settings
            if is_inexact(self._weights[key].dtype) and self._weights[key].ndim
        }
        # Constant nodes are an exporter's own numbers, unless it keeps the weights in them too.
        weights = {x.name: floats[x.name] for x in graph.initializer if x.name in floats} or floats
        return Graph(inputs, outputs, self._weights, nodes, convert, names_of, weights)

    def _refuse(self, what: object) -> None:
        """Note something unsupported and go on reading, so that one error can list it all."""
        self._unsupported[str(what)] = None

    def _define(self, scope: dict[str, Key | None], name: str) -> Key:
        require(name not in scope, f"the value {text(name)} is made twice.")
        scope[name] = key = next(self._keys)
        return key

    def _array(self, proto: onnx.TensorProto) -> Any:
        try:
            return self._tensor(proto)
        except NotFoundError as error:
            return self._refuse(error)

    def _dtype(self, code: int) -> Any:
        try:
            return dtype_of(code)
        except NotFoundError as error:
            return self._refuse(error)

    def _meta(self, info: onnx.ValueInfoProto) -> Any:
        kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
        require(kind, f"the input {text(info.name)} has no type.")
        if kind != "tensor_type":
            return self._refuse(f"inputs of {kind}")
        if not tensor.HasField("shape"):
            return self._refuse(f"an input of unknown rank ({text(info.name)})")
        sizes = tensor.shape.dim
        require(len(sizes) <= MAX_RANK, f"the input {text(info.name)} has over {MAX_RANK} axes.")
        shape = (max(x.dim_value, UNKNOWN) if x.HasField("dim_value") else UNKNOWN for x in sizes)
        dtype = self._dtype(tensor.elem_type)
        return None if dtype is None else TensorMeta(tuple(shape), dtype)

    # Decoding

    def _attribute(self, proto: AttributeProto) -> _Attribute:
        """Decode an attribute. Its value is None if no converter takes its type, as for a graph."""
        value: Any = None
        if proto.ref_attr_name:
            return _Attribute(proto.type, None, proto.ref_attr_name)
        if proto.type in _LIST_FIELDS:
            value = tuple(getattr(proto, _LIST_FIELDS[proto.type]))
        elif proto.type in (AttributeProto.INT, AttributeProto.FLOAT):
            value = proto.i if proto.type == AttributeProto.INT else proto.f
        elif proto.type == AttributeProto.STRING:
            value = proto.s.decode(errors="replace")
        elif proto.type == AttributeProto.TENSOR:
            value = self._array(proto.t)
        return _Attribute(proto.type, value)

    def _decode_nodes(self, nodes: Iterable[Any], imports: Iterable[Any]) -> list[_DecodedNode]:
        opsets = {_domain(each.domain): each.version for each in imports}
        return [
            _DecodedNode(
                _domain(node.domain),
                node.op_type,
                node.overload,
                opsets.get(_domain(node.domain)),
                node.name or next(iter(node.output), ""),
                tuple(node.input),
                tuple(node.output),
                {each.name: self._attribute(each) for each in node.attribute},
            )
            for node in nodes
        ]

    def _function(self, proto: onnx.FunctionProto) -> _Function:
        defaults = {each.name: self._attribute(each) for each in proto.attribute_proto}
        body = self._decode_nodes(proto.node, proto.opset_import)
        return _Function(tuple(proto.input), tuple(proto.output), defaults, body)

    def _schema_function(self, schema: Any) -> _Function:
        """Return the function body by which ONNX defines an operator in terms of others."""
        if (key := (schema.name, schema.since_version)) not in self._schema_functions:
            function = self._function(schema.function_body)
            attrs = {k: x.default_value for k, x in schema.attributes.items()}
            defaults = {k: self._attribute(x) for k, x in attrs.items() if x.type}
            self._schema_functions[key] = function._replace(defaults=defaults)
        return self._schema_functions[key]

    # Inlining

    def _inlined_size(
        self, body: Sequence[_DecodedNode], depth: int, counts: dict[Any, int]
    ) -> int:
        """Count the nodes that inlining would give, since they may double at every level.

        Inlining copies names and attributes too, so every 16 of those count as one more.
        """
        _check_depth(depth)
        for key in (each[:3] for each in body):
            if key in self._functions and key not in counts:
                *names, inner = self._functions[key]
                counts[key] = (
                    self._inlined_size(inner, depth + 1, counts) + sum(map(len, names)) // 16
                )
        return sum(
            1 + (len(x.inputs) + len(x.outputs) + len(x.attrs)) // 16 + counts.get(x[:3], 0)
            for x in body
        )

    def _inline(
        self,
        body: Sequence[_DecodedNode],
        scope: dict[str, Key | None],
        given: Mapping[str, _Attribute],
        depth: int,
    ) -> None:
        _check_depth(depth)
        for each in body:
            attrs = {
                name: given[x.reference] if x.reference else x
                for name, x in each.attrs.items()
                if not x.reference or x.reference in given
            }
            inputs = [_look_up(scope, name) if name else None for name in each.inputs]
            if function := self._functions.get(each[:3]):
                made = self._inline_function(each, function, inputs, attrs, depth)
            else:
                made = self._add_node(each, inputs, attrs, depth)
            for name, key in itertools.zip_longest(each.outputs, made[: len(each.outputs)]):
                if name:
                    self._define(scope, name)
                    scope[name] = scope[name] if key is None else key

    def _inline_function(
        self,
        node: _DecodedNode,
        function: _Function,
        inputs: Sequence[Key | None],
        attrs: Mapping[str, _Attribute],
        depth: int,
    ) -> Sequence[Key | None]:
        require(
            len(inputs) <= len(function.inputs) and len(node.outputs) <= len(function.outputs),
            f"{_label(node)} has more inputs or outputs than its function.",
        )
        scope = dict(itertools.zip_longest(function.inputs, inputs))
        self._inline(function.body, scope, {**function.defaults, **attrs}, depth + 1)
        return [_look_up(scope, name) for name in function.outputs]

    def _add_node(
        self,
        node: _DecodedNode,
        inputs: list[Key | None],
        attrs: Mapping[str, _Attribute],
        depth: int,
    ) -> Sequence[Key | None]:
        """Add an operator's node and return the keys of its outputs, or none if it is refused."""
        if (schema := self._supported_schema(node)) is None:
            return ()
        _check_against_schema(node, schema, inputs, attrs)
        values = {name: x.value for name, x in attrs.items()}
        if node.kind == "Constant":
            return self._constant(node, values)
        if node.kind not in ENTRIES:
            before, self._unsupported = self._unsupported, {}
            made = self._inline_function(node, self._schema_function(schema), inputs, attrs, depth)
            is_unsupported, self._unsupported = bool(self._unsupported), before
            if is_unsupported:
                self._refuse(text(node.kind))
            return made
        if node.kind == "Cast":
            self._dtype(values["to"])
        while inputs and inputs[-1] is None:
            inputs.pop()
        outputs = tuple(next(self._keys) if name else None for name in node.outputs)
        self._nodes.append(
            Node(node.kind, node.name, tuple(inputs), outputs, values, node.opset or 0)
        )
        for refused in ENTRIES.refusals(self._nodes[-1]):
            self._refuse(refused)
        _check_node_count(len(self._nodes))
        return outputs

    def _supported_schema(self, node: _DecodedNode) -> Any:
        kind, opset = text(node.kind), node.opset
        if node.domain:
            return self._refuse(f"{kind} of the domain {text(node.domain)}")
        if node.kind in _CONTROL_FLOW:
            return self._refuse(f"{kind} (control flow)")
        if opset is None:
            raise InvalidArgumentError(f"{_label(node)} has no opset.")
        if opset > (newest := defs.onnx_opset_version()):
            return self._refuse(f"opset {opset} (the installed onnx knows up to {newest})")
        schema = _schema(node.kind, opset)
        if not schema or not (
            node.kind in ENTRIES or node.kind == "Constant" or schema.has_function
        ):
            return self._refuse(kind)
        # Outside our range, an operator will do if it is the same as at the nearer end.
        nearest = _schema(node.kind, min(max(opset, OLDEST_OPSET), NEWEST_OPSET))
        if not nearest or nearest.since_version != schema.since_version:
            return self._refuse(f"{kind} of opset {opset} (not {OLDEST_OPSET} to {NEWEST_OPSET})")
        return schema

    def _constant(self, node: _DecodedNode, values: Mapping[str, Any]) -> Sequence[Key]:
        """Make a Constant a weight, so that a large one is copied to a place only once."""
        require(len(values) == 1, f"{_label(node)} must have one attribute, got {len(values)}.")
        ((name, value),) = values.items()
        if name.startswith(("value_int", "value_float")):
            if (spelling := (name, id(value))) not in self._literals:
                array = np.array(value, "int64" if "int" in name else "float32")
                self._literals[spelling] = value, frozen(array)
            value = self._literals[spelling][1]
        elif name != "value":
            self._refuse(f"'Constant' with {name}")
        self._weights[key := next(self._keys)] = value
        return [key]


def _label(node: _DecodedNode) -> str:
    return f"node {text(node.name)} of kind {text(node.kind)}"


def _look_up(scope: Mapping[str, Key | None], name: str) -> Any:
    if name not in scope:
        raise InvalidArgumentError(f"the value {text(name)} is read before anything makes it.")
    return scope[name]


def _check_node_count(nodes: int) -> None:
    require(nodes <= MAX_NODES, f"it has over {MAX_NODES:,} nodes, with its functions inlined.")


def _check_depth(depth: int) -> None:
    require(
        depth <= MAX_FUNCTION_DEPTH,
        f"its functions call themselves, or nest more than {MAX_FUNCTION_DEPTH} deep.",
    )


def _check_against_schema(
    node: _DecodedNode, schema: Any, inputs: Sequence[Key | None], attrs: Mapping[str, _Attribute]
) -> None:
    """Check a node's inputs, outputs and attributes against its opset's definition."""
    label, declared = _label(node), schema.attributes
    require(
        schema.min_input <= len(inputs) <= schema.max_input
        and schema.min_output <= len(node.outputs) <= schema.max_output,
        f"{label} cannot have {len(inputs)} inputs and {len(node.outputs)} outputs.",
    )
    formal = schema.inputs
    for position, key in enumerate(inputs):
        parameter = formal[min(position, len(formal) - 1)]
        if key is None and parameter.option.name != "Optional":
            raise InvalidArgumentError(f"{label} lacks its input {parameter.name}.")
    for name, attribute in attrs.items():
        require(
            name in declared,
            f"{label} has the attribute {text(name)}, which opset {node.opset} does not define.",
        )
        expected = declared[name].type
        require(
            attribute.type == expected.value,
            f"the attribute {text(name)} of {label} must be of type {expected.name}.",
        )
    for name, attribute in declared.items():
        require(name in attrs or not attribute.required, f"{label} lacks its attribute {name}.")
