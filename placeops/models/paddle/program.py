"""Reads NAME.json, which is Paddle 3's format."""

import itertools
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from placeops.registry import InvalidArgumentError, NotFoundError, TensorMeta, is_inexact, require

from ..graph import Node, text
from .encoding import attribute, field, items, parse, type_of
from .entries import ENTRIES
from .saved import SavedProgram, check_op_count

_VERSIONS = range(1, 5)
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
_FLOAT_RESULTS = {"exp", "expm1", "log", "log1p", "log2", "log10"}


class _Reader:
    def __init__(self, ops: list[dict[str, Any]]) -> None:
        self.saved = SavedProgram()
        self._used = {key for op in _nested(ops) for key in _operands(op)}
        self._buffer: dict[int, int] = {}
        """Maps a value to its buffer, which is named by the first value that was stored in it."""
        self._latest: ChainMap[int, int] = ChainMap()
        """Maps a buffer to the value that in-place ops have left in it. A branch adds a map."""
        self._new_keys = itertools.count(-1, -1)
        self._absent: set[int] = set()

    def add(self, position: int, op: dict[str, Any]) -> None:
        if (kind := _kind(op)) == "p":
            name = field(field(op, "A", list), 3, str)
            key, meta = self._source(name, field(op, "O", dict))
            if name.endswith(".dropout_state__non_persistable"):  # rnn's, which no file holds
                self._absent.add(key)
            else:
                self.saved.add_parameter(name, key, meta)
            return
        if kind == "if":
            self._add_if(position, op)
            return
        if "regions" in op or not (kind in ENTRIES or kind in ("data", "fetch")):
            self._refuse(op)
            return
        encoded = {field(each, "N", str): each.get("AT") for each in items(op, "A", dict)}
        attrs = {}
        for name in (x for x in encoded if x not in _METADATA_ATTRS):
            with self.saved.refusing():
                attrs[name] = attribute(name, encoded[name])
        inputs, results = tuple(map(self._current, _operands(op))), items(op, "O", dict)
        if kind == "data":
            name = field(attrs, "name", str)
            self.saved.add_input(name, *self._source(name, field(results, 0, dict)))
        elif kind == "fetch":
            name, key = field(attrs, "name", str), field(inputs, 0, int)
            require(self.saved.types[key], f"the output {text(name)} is a list, not a tensor.")
            self.saved.add_output(name, key, field(attrs, "col", int))
        else:
            outputs = self._outputs(results)
            if kind == "share_data_" and (view := next(iter(outputs), None)):
                self._buffer[view] = self._buffer[field(inputs, 0, int)]
            elif kind.endswith("_") and kind not in _NOT_IN_PLACE:
                outputs[:1] = [self._overwrite(inputs, results, outputs)]
            self._correct_type(kind, inputs, outputs)
            layer = field(encoded["struct_name"], "D", str) if "struct_name" in encoded else ""
            self.saved.nodes.append(Node(kind, f"{layer}{position}", inputs, tuple(outputs), attrs))

    def _add_if(self, position: int, op: dict[str, Any]) -> None:
        """Its outputs are what the branch yields, and the outer buffers that either one changes."""
        condition, blocks = self._current(field(_operands(op), 0, int)), list(_blocks(op))
        require(len(blocks) in (1, 2), f"an if has {len(blocks):,} branches.")
        branches = [self._branch(ops) for ops in (*blocks, [])[:2]]
        results = self._outputs(items(op, "O", dict))
        changed = {x for *_, latest in branches for x in latest if x in self._latest}
        merged = {buffer: next(self._new_keys) for buffer in sorted(changed)}
        outputs = *results, *merged.values()
        for nodes, yielded, latest in branches:
            require(len(yielded) == len(results), "a branch does not yield the outputs of its if.")
            values = *yielded, *(latest.get(buffer, self._latest[buffer]) for buffer in merged)
            pairs = zip(values, outputs, strict=True)
            nodes += [Node("assign", f"{position}", (x,), (key,), {}) for x, key in pairs]
        for buffer, key in merged.items():
            self._buffer[key], self._latest[buffer] = buffer, key
            self.saved.types[key] = self.saved.types[buffer]
        node = Node("if", f"{position}", (condition,), outputs, {})
        self.saved.nodes.append(node._replace(branches=tuple(nodes for nodes, *_ in branches)))

    def _branch(self, ops: list[dict[str, Any]]) -> tuple[list[Node], list[int | None], Any]:
        """Return its nodes, the values that it yields, and what it leaves in each buffer."""
        outer = self.saved.nodes, self._latest
        self.saved.nodes, self._latest = nodes, latest = list[Node](), self._latest.new_child()
        yielded = []
        for position, op in enumerate(ops):
            if _kind(op).endswith(".yield"):
                yielded = list(map(self._current, _operands(op)))
            else:
                self.add(position, op)
        self.saved.nodes, self._latest = outer
        return nodes, yielded, latest.maps[0]

    def _correct_type(self, kind: str, inputs: Any, outputs: list[int | None]) -> None:
        """For exp and log of integers Paddle computes float32, but declares the input's dtype."""
        types, source, key = self.saved.types, next(iter(inputs), None), next(iter(outputs), None)
        if source and key and (meta := types[source]):
            if kind in _FLOAT_RESULTS and not is_inexact(meta.dtype):
                types[key] = TensorMeta(meta.shape, "float32")
            elif kind == "assign":
                types[key] = meta

    def _refuse(self, op: dict[str, Any]) -> None:
        self.saved.refuse(text(_kind(op)))
        for kind in map(_kind, _nested([op])):
            if kind not in ENTRIES and kind != "if" and not kind.endswith(".yield"):
                self.saved.refuse(text(kind))
        self._outputs(items(op, "O", dict) if "O" in op else [])

    def _outputs(self, results: list[dict[str, Any]]) -> list[int | None]:
        """A by-product that nothing reads may have any type, or none."""
        return [self._new(x) if field(x, "%", int) in self._used else None for x in results]

    def _new(self, result: dict[str, Any]) -> int:
        key, types = field(result, "%", int), self.saved.types
        require(key > 0 and key not in types, f"the value {text(key)} is made twice.")
        types[key] = TensorMeta((), "float32")  # to read on, if its own type is refused
        with self.saved.refusing():
            types[key] = type_of(result)
        self._buffer[key] = self._latest[key] = key
        return key

    def _source(self, name: str, result: dict[str, Any]) -> tuple[int, TensorMeta]:
        key = self._new(result)
        if (meta := self.saved.types[key]) is None:
            raise InvalidArgumentError(f"{text(name)} is a list, not a tensor.")
        return key, meta

    def _current(self, key: int | None) -> int | None:
        if key is None or key in self._absent:
            return None
        is_made = self._buffer.get(key) in self._latest
        require(is_made, f"the value {text(key)} is read before anything makes it.")
        return self._latest[self._buffer[key]]

    def _overwrite(self, inputs: Any, results: Any, outputs: list[int | None]) -> int:
        """Record an in-place op, so that later readers of its input get its result."""
        buffer, result = self._buffer[field(inputs, 0, int)], field(results, 0, dict)
        if buffer in self.saved.weights:
            self.saved.refuse_change(self.saved.weights[buffer])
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
    check_op_count(sum(1 for _ in _nested(blocks[0])))
    reader = _Reader(blocks[0])
    for position, op in enumerate(blocks[0]):
        reader.add(position, op)
    return reader.saved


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


def _nested(ops: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The ops, and those in their branches and loops."""
    for op in ops:
        yield op
        for block in _blocks(op) if "regions" in op else ():
            yield from _nested(block)
