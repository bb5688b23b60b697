"""Reads NAME.json. Its inputs, outputs, parameters and ops are checked before any weight."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from placeops.registry import InvalidArgumentError, NotFoundError, TensorMeta, listed, require

from ..graph import Key, Node, text
from .encoding import attribute, field, items, parse, type_of
from .entries import ENTRIES

MAX_OPS = 100_000
MAX_LISTED = 200
_VERSIONS = range(1, 5)
_IO_KINDS = ("p", "data", "fetch")
_CONTROL_FLOW = {"if", "while", "pylayer"}
# These say where Paddle ran an op, what it called it, and what it would differentiate.
_METADATA_ATTRS = {
    "place",
    "struct_name",
    "stop_gradient",
    "persistable",
    "op_callstack",
    "op_namescope",
}
# Of the ops whose name ends in _, these leave their first input as it is.
_NOT_IN_PLACE = {"batch_norm_", "sync_batch_norm_", "share_data_"}


class SavedProgram:
    def __init__(self, ops: list[dict[str, Any]]) -> None:
        self.inputs: dict[str, tuple[Key, TensorMeta]] = {}
        self.outputs: dict[str, Key] = {}
        self.parameters: dict[str, TensorMeta] = {}
        self.weights: dict[Key, str] = {}
        self.nodes: list[Node] = []
        self.types: dict[Key, TensorMeta | None] = {}
        self._used = {key for op in ops for key in _operands(op)}
        self._buffer: dict[int, int] = {}
        """Maps a value to its buffer, which is named by the first value that was stored in it."""
        self._latest: dict[int, int] = {}
        """Maps a buffer to the value that in-place ops have left in it."""
        self._absent: set[int] = set()
        self._columns: dict[str, int] = {}
        for position, op in enumerate(ops):
            self._add(position, op)
        require(self.outputs, "it has no outputs.\nSave the layer with paddle.jit.save.")
        self.outputs = dict(sorted(self.outputs.items(), key=lambda x: self._columns[x[0]]))

    def _add(self, position: int, op: dict[str, Any]) -> None:
        if (kind := _kind(op)) == "p":
            name = field(field(op, "A", list), 3, str)
            key, meta = self._source(name, field(op, "O", dict))
            if name.endswith(".dropout_state__non_persistable"):  # rnn's, which no file holds
                self._absent.add(key)
                return
            require(-1 not in meta.shape, f"the parameter {text(name)} has an unknown size.")
            known = self.parameters.setdefault(name, meta)
            require(known == meta, f"two parameters are named {text(name)}.")
            self.weights[key] = name
            return
        encoded = {field(each, "N", str): each.get("AT") for each in items(op, "A", dict)}
        attrs = {
            name: attribute(name, x) for name, x in encoded.items() if name not in _METADATA_ATTRS
        }
        inputs, results = tuple(map(self._current, _operands(op))), items(op, "O", dict)
        if kind == "data":
            name = field(attrs, "name", str)
            require(name not in self.inputs, f"two inputs are named {text(name)}.")
            self.inputs[name] = self._source(name, field(results, 0, dict))
        elif kind == "fetch":
            name, key = field(attrs, "name", str), field(inputs, 0, int)
            require(name not in self.outputs, f"two outputs are named {text(name)}.")
            require(self.types[key], f"the output {text(name)} is a list, not a tensor.")
            self.outputs[name], self._columns[name] = key, field(attrs, "col", int)
        else:
            # Ops have by-products, such as dropout's uint8 mask, that nothing reads.
            outputs = [self._new(x) if field(x, "%", int) in self._used else None for x in results]
            if kind == "share_data_" and (view := next(iter(outputs), None)):
                self._buffer[view] = self._buffer[field(inputs, 0, int)]
            elif kind.endswith("_") and kind not in _NOT_IN_PLACE:
                outputs[:1] = [self._overwrite(kind, inputs, results, outputs)]
            layer = field(encoded["struct_name"], "D", str) if "struct_name" in encoded else ""
            self.nodes.append(Node(kind, f"{layer}{position}", inputs, tuple(outputs), attrs))

    def _new(self, result: dict[str, Any]) -> int:
        key = field(result, "%", int)
        require(key > 0 and key not in self.types, f"the value {text(key)} is made twice.")
        self.types[key] = type_of(result)
        self._buffer[key] = self._latest[key] = key
        return key

    def _source(self, name: str, result: dict[str, Any]) -> tuple[int, TensorMeta]:
        key = self._new(result)
        if (meta := self.types[key]) is None:
            raise InvalidArgumentError(f"{text(name)} is a list, not a tensor.")
        return key, meta

    def _current(self, key: int | None) -> int | None:
        if key is None or key in self._absent:
            return None
        require(key in self.types, f"the value {text(key)} is read before anything makes it.")
        return self._latest[self._buffer[key]]

    def _overwrite(self, kind: str, inputs: Any, results: Any, outputs: list[int | None]) -> int:
        """Record an in-place op, so that later readers of its input get its result."""
        buffer, result = self._buffer[field(inputs, 0, int)], field(results, 0, dict)
        if buffer in self.weights:
            raise NotFoundError(
                f"{text(kind)} changes the parameter {text(self.weights[buffer])}.\n"
                "A model cannot keep state between calls."
            )
        key = outputs[0] or self._new(result)
        self._buffer[key], self._latest[buffer] = buffer, key
        return key


def read_program(path: Path) -> SavedProgram:
    document = parse(path)
    header = field(document, "base_code", dict)
    require(header.get("magic") == "pir", 'it is not a Paddle program: its magic is not "pir".')
    if (version := field(header, "version", int)) not in _VERSIONS:
        raise NotFoundError(f"its format has version {text(version)}; the newest known is 4.")
    blocks = list(_blocks(field(document, "program", dict)))
    require(len(blocks) == 1, f"it has {len(blocks)} blocks at the top, where a program has one.")
    require(len(blocks[0]) <= MAX_OPS, f"it has {len(blocks[0]):,} ops; the limit is {MAX_OPS:,}.")
    _refuse_unknown_ops(blocks[0])
    program = SavedProgram(blocks[0])
    refused = {x: None for node in program.nodes for x in ENTRIES.refusals(node)}
    if refused:
        raise NotFoundError(f"these attributes are not supported:\n{listed(refused, MAX_LISTED)}.")
    return program


def _kind(op: dict[str, Any]) -> str:
    """Dialect 0 is Paddle's built-in one, and 1 is that of its operators."""
    kind = field(op, "#", str)
    return f"builtin.{kind[2:]}" if kind.startswith("0.") else kind.removeprefix("1.")


def _operands(op: dict[str, Any]) -> list[int | None]:
    """An optional input that is left out has the number 0."""
    return [field(x, "%", int) or None for x in items(op, "I", dict)] if "I" in op else []


def _blocks(parent: dict[str, Any]) -> Iterator[list[dict[str, Any]]]:
    for region in items(parent, "regions", dict):
        for block in items(region, "blocks", dict):
            yield items(block, "ops", dict)


def _unknown_ops(ops: list[dict[str, Any]]) -> Iterator[str]:
    for op in ops:
        kind = _kind(op)
        if "regions" in op or not (kind in ENTRIES or kind in _IO_KINDS):
            yield kind
        for block in _blocks(op) if "regions" in op else ():
            yield from (each for each in _unknown_ops(block) if not each.endswith(".yield"))


def _refuse_unknown_ops(ops: list[dict[str, Any]]) -> None:
    if kinds := sorted(set(_unknown_ops(ops))):
        message = f"these ops are not supported:\n{listed(map(text, kinds), MAX_LISTED)}."
        if _CONTROL_FLOW.intersection(kinds):
            message += "\nControl flow is not supported: save a model that takes one path."
        raise NotFoundError(message)
