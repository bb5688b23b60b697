"""Turns a ModelProto into a Graph, and lists all that is unsupported."""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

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

from ..graph import AnyRank, Graph, Key, Node, text
from . import normalize
from .entries import ENTRIES, convert
from .normalize import MAX_FILE_BYTES, OLDEST_OPSET, all_nodes, kind_of, label_of, schema_of
from .patterns import fuse_log_softmax
from .quantization import INT4_TENSOR, INT4_TYPES
from .tensors import MAX_RANK, TensorReader, dtype_of

NEWEST_OPSET = 29
MAX_LISTED = 100
_KNOWN = ("Constant", "If")
_UPGRADED = ("Upsample",)
"""The converter replaces these."""
_TAKE_SETTINGS = ("Dropout", "Pad", "Resize")
"""Their later inputs are no weights, even where they are floats."""
_LIST_FIELDS = {
    AttributeProto.INTS: "ints",
    AttributeProto.FLOATS: "floats",
    AttributeProto.STRINGS: "strings",
}

Scope = ChainMap[str, Key]


def read_graph(path: Path) -> Graph:
    try:
        return _Reader(path).graph(_parse(path))
    except OSError:
        raise
    except Exception as error:  # protobuf, onnx and NumPy have their own, for what a file may hold
        is_ours = isinstance(error, PlaceopsError)
        kind = type(error) if is_ours else InvalidArgumentError
        reason = error if is_ours else f"it is not a valid ONNX model.\n{text(reason_of(error))}"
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


def _unknown_kinds(model: onnx.ModelProto) -> set[str]:
    return set(map(kind_of, all_nodes(model.graph.node))) - {*ENTRIES, *_KNOWN}


class _Reader:
    def __init__(self, path: Path) -> None:
        self._tensor = TensorReader(path)
        self._weights: dict[Key, Array] = {}
        self._unpacking: dict[Key, Node] = {}
        """For a 4-bit initializer. It goes before each reader, to be in the same stage."""
        self._opsets: dict[str, int] = {}
        self._stated_opset = 0
        self._unsupported = set[str]()
        self._defined = set[str]()
        """The operators that ONNX's definitions have replaced."""
        self._keys = itertools.count()

    def graph(self, model: onnx.ModelProto) -> Graph:
        graph, scope = self._normalized(model).graph, Scope()
        self._initializers(graph, scope)
        # Older exporters list every weight as an input too.
        given = [each for each in graph.input if each.name not in scope]
        inputs = {each.name: (self._define(scope, each.name), self._meta(each)) for each in given}
        nodes = self._nodes(graph.node, scope)
        outputs = {each.name: _look_up(scope, each.name) for each in graph.output}
        self._require_supported()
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

    def _normalized(self, model: onnx.ModelProto) -> onnx.ModelProto:
        opset = self._stated_opset = normalize.opsets_of(model).get("", OLDEST_OPSET)
        if opset > (newest := defs.onnx_opset_version()):
            raise NotFoundError(f"it has opset {opset}, and the installed onnx knows {newest}.")
        model = normalize.with_functions_inlined(model)
        if opset < OLDEST_OPSET:
            self._unsupported |= set(map(text, _unknown_kinds(model).difference(_UPGRADED)))
            self._require_supported()  # the converter would stop at the first
            model = normalize.upgraded(model)
        stated = _unknown_kinds(model)
        model = normalize.with_definitions_inlined(model, {*ENTRIES, *_KNOWN})
        self._defined = stated - _unknown_kinds(model)
        self._opsets = normalize.opsets_of(model)
        return model

    def _refuse(self, what: object) -> None:
        """Note something unsupported and go on reading, so that one error can list it all."""
        self._unsupported.add(str(what))

    def _require_supported(self) -> None:
        if self._unsupported:
            names = listed(sorted(self._unsupported), MAX_LISTED)
            defined = listed(map(text, sorted(self._defined)), MAX_LISTED)
            note = f"\nThat includes what defines {defined}." if self._defined else ""
            raise NotFoundError(f"it uses what is not implemented:\n{names}.{note}")

    def _define(self, scope: Scope, name: str) -> Key:
        require(name not in scope.maps[0], f"the value {text(name)} is made twice.")
        scope[name] = key = next(self._keys)
        return key

    def _initializers(self, graph: onnx.GraphProto, scope: Scope) -> None:
        for tensor in graph.initializer:
            key = self._define(scope, tensor.name)
            if tensor.data_type in INT4_TYPES:
                self._weights[packed := next(self._keys)] = self._tensor.packed(tensor)
                attrs = {"shape": tuple(tensor.dims), "dtype": INT4_TYPES[tensor.data_type]}
                self._unpacking[key] = Node(INT4_TENSOR, tensor.name, (packed,), (key,), attrs)
            else:
                self._weights[key] = self._array(tensor)
        for sparse in graph.sparse_initializer:
            self._define(scope, sparse.values.name)
            self._refuse("sparse initializers")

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
        sizes = tensor.shape.dim
        require(len(sizes) <= MAX_RANK, f"the input {text(info.name)} has over {MAX_RANK} axes.")
        shape = (max(x.dim_value, UNKNOWN) if x.HasField("dim_value") else UNKNOWN for x in sizes)
        if (dtype := self._dtype(tensor.elem_type)) is None:
            return None
        return TensorMeta(tuple(shape), dtype) if tensor.HasField("shape") else AnyRank(dtype)

    def _attribute(self, proto: AttributeProto) -> Any:
        """None if no entry takes its type, as for a graph."""
        if proto.type in _LIST_FIELDS:
            return tuple(getattr(proto, _LIST_FIELDS[proto.type]))
        if proto.type in (AttributeProto.INT, AttributeProto.FLOAT):
            return proto.i if proto.type == AttributeProto.INT else proto.f
        if proto.type == AttributeProto.STRING:
            return proto.s.decode(errors="replace")
        return self._array(proto.t) if proto.type == AttributeProto.TENSOR else None

    def _nodes(self, protos: Iterable[onnx.NodeProto], scope: Scope) -> list[Node]:
        nodes = list[Node]()
        for node in filter(None, (self._node(each, scope) for each in protos)):
            nodes += [*filter(None, map(self._unpacking.get, node.inputs)), node]
        return fuse_log_softmax(nodes, self._weights)

    def _node(self, proto: onnx.NodeProto, scope: Scope) -> Node | None:
        inputs = [_look_up(scope, name) if name else None for name in proto.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        outputs = tuple(next(self._keys) if name else None for name in proto.output)
        attrs = {each.name: self._attribute(each) for each in proto.attribute}
        name, kind = proto.name or next(iter(proto.output), ""), kind_of(proto)
        node = Node(
            kind,
            name,
            tuple(inputs),
            outputs,
            attrs,
            normalize.stamped_opset(proto) or self._stated_opset,
        )
        if kind == "If":
            graphs = {each.name: each.g for each in proto.attribute}
            branches = (self._branch(node, graphs[f"{x}_branch"], scope) for x in ("then", "else"))
            node = node._replace(attrs={}, branches=tuple(branches))
        elif kind == "Constant":
            self._weights[outputs[0]] = self._constant(proto, attrs)
        else:
            self._unsupported.update(self._refusals(proto, node))
        for each, key in zip(proto.output, outputs, strict=True):
            if each:
                require(each not in scope.maps[0], f"the value {text(each)} is made twice.")
                scope[each] = key
        return None if kind == "Constant" else node

    def _branch(self, node: Node, graph: onnx.GraphProto, outer: Scope) -> Sequence[Node]:
        is_valid = not graph.input and len(graph.output) == len(node.outputs)
        require(is_valid, f"a branch of {node} must take nothing, and give each of its outputs.")
        self._initializers(graph, scope := outer.new_child())
        nodes = self._nodes(graph.node, scope)
        for result, key in zip(graph.output, node.outputs, strict=True):
            nodes.append(Node("Identity", node.name, (_look_up(scope, result.name),), (key,), {}))
        return nodes

    def _refusals(self, proto: onnx.NodeProto, node: Node) -> Iterator[str]:
        if node.kind in ENTRIES and not proto.domain:
            opset = normalize.stamped_opset(proto) or self._opsets[""]
            # Outside our range, an operator will do if it is the same as at the nearer end.
            nearest = schema_of(proto, min(max(opset, OLDEST_OPSET), NEWEST_OPSET))
            schema = schema_of(proto, opset)
            if not (schema and nearest and schema.since_version == nearest.since_version):
                yield f"{text(node.kind)} of opset {opset}"
            if node.kind == "BatchNormalization" and opset < 14 and len(node.outputs) > 1:
                yield "'BatchNormalization' in training, before opset 14"
            for name in node.attrs.keys() & {"to", "dtype"}:
                self._dtype(node.attrs[name])
        yield from ENTRIES.refusals(node)

    def _constant(self, proto: onnx.NodeProto, attrs: dict[str, Any]) -> Any:
        """Make a Constant a weight, so that a large one is copied to a place only once."""
        require(len(attrs) == 1, f"{label_of(proto)} must have one attribute, got {len(attrs)}.")
        ((name, value),) = attrs.items()
        if name.startswith(("value_int", "value_float")):
            return frozen(np.array(value, "int64" if "int" in name else "float32"))
        return value if name == "value" else self._refuse(f"'Constant' with {name}")


def _look_up(scope: Scope, name: str) -> Key:
    require(name in scope, f"the value {text(name)} is read before anything makes it.")
    return scope[name]
