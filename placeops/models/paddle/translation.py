"""Turns Paddle 2's ops, which write named variables, into Paddle 3's, which each make new values.

A rule, in `legacy`, takes what it understands from an op. Whatever it leaves is refused.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from placeops.registry import InvalidArgumentError, TensorMeta, require
from placeops.registry.internal import brief

from ..graph import Node, text
from .encoding import dtype_named, tensor_meta
from .program_desc import OpDesc, ProgramDesc, VarDesc, Variables, dtype_name
from .saved import SavedProgram

# fmt: off
# These choose a device or a library, say where an op came from, or hold a quantizer's statistics.
_METADATA_ATTRS = {
    "op_role", "op_role_var", "op_namescope", "op_callstack", "op_device", "is_test", "inplace",
    "force_cpu", "place_type", "use_cudnn", "use_mkldnn", "use_onednn", "use_addto",
    "exhaustive_search", "workspace_size_MB", "with_quant_attr", "out_threshold", "skip_quant",
}
# oneDNN's fusion and quantization, with the values at which they are off.
_NEUTRAL_ATTRS: dict[str, Any] = {
    **dict.fromkeys([
        "fuse_relu", "fuse_brelu", "fuse_with_relu", "fuse_relu_before_depthwise_conv",
        "fuse_residual_connection", "force_fp32_output", "use_quantizer",
    ], False),
    **dict.fromkeys([
        "Scale_in", "Scale_in_eltwise", "Scale_out", "Scale_x", "Scale_y", "scale_x", "scale_out",
    ], 1),
    **{f"fused_{op}_{slot}": [] for op in ("reshape", "transpose") for slot in ("X", "Y", "Out")},
    "Scale_weights": [1], "scale_y": [1], "fuse_alpha": 0, "fuse_beta": 0,
    "fuse_activation": "", "x_data_format": "", "y_data_format": "", "data_format": "AnyLayout",
    "mkldnn_data_type": "float32", "onednn_data_type": "", "fuse_brelu_threshold": 6,
}
# fmt: on
# batch_norm names its running statistics as outputs too, and a model leaves those as they are.
_STATISTICS = ("MeanOut", "VarianceOut")


class Rule(NamedTuple):
    translate: Callable[["OldOp"], int | tuple[int, ...]]
    outputs: list[str]
    """The slots of the values that it returns. A star marks a list."""


class OldOp:
    """An op under translation. Its methods that return an `int` give the key of a value."""

    def __init__(self, desc: OpDesc, block: "_Block") -> None:
        self.kind, self.version, self._desc, self._block = desc.kind, block.version, desc, block
        self._slots_left, self._attrs_left = dict(desc.inputs), dict(desc.attrs)
        self._lists: dict[int, list[int]] = {}
        self._name = next((names[0] for names in desc.outputs.values()), desc.kind)

    def input(self, slot: str) -> int | None:
        """A slot whose name ends in a star holds a list."""
        name = slot.removesuffix("*")
        self._slots_left.pop(name, None)
        return self._value(self._desc.inputs.get(name, []), is_list=name != slot)

    def operand(self, sources: str, default: Any) -> int:
        """The first of some slots that is filled, or else the attribute that is named last."""
        *slots, name = sources.split("|")
        given = [key for key in map(self.input, slots) if key]
        if isinstance(value := self._desc.attrs.get(name), Variables):
            self._attrs_left.pop(name, None)
            given += filter(None, [self._value(value.names, is_list=len(value.names) > 1)])
        if given:
            self._attrs_left.pop(name, None)
            return given[0]
        return self.constant(self.attr(name, default))

    def attr(self, name: str, default: Any) -> Any:
        """A type in place of the default means that there is none."""
        self._attrs_left.pop(name, None)
        value = self._desc.attrs.get(name, default)
        expected = default if isinstance(default, type) else type(default)
        require(not isinstance(value, type), f"{self} has no attribute {text(name)}.")
        numbers = (bool, int, float) if expected is float else (bool, int)
        if expected is list:
            is_valid = type(value) is list and all(isinstance(x, int | float) for x in value)
        else:
            is_valid = type(value) in ((str,) if expected is str else numbers)
        if not is_valid:
            self.refuse(name, value)
            return expected()
        return value

    def dtype(self, name: str, default: Any) -> str:
        code = self.attr(name, default)
        return "Undefined" if code == -1 else self._block.dtype(dtype_name(code))

    def only(self, **values: Any) -> None:
        """Refuse any other value of these attributes."""
        for name, supported in values.items():
            if (value := self._attrs_left.pop(name, supported)) != supported:
                self.refuse(name, value)

    def ignore(self, *names: str) -> None:
        for name in names:
            self._attrs_left.pop(name, None)

    def refuse(self, name: str, value: Any) -> None:
        is_tensor = isinstance(value, Variables)
        what = f"a tensor for {text(name)}" if is_tensor else f"{name}={brief(value)}"
        self._block.saved.refuse(f"{text(self.kind)} with {what}")

    def declared(self, slot: str) -> TensorMeta:
        """An input's type in the file. Its rank and dtype are checked when the model is traced."""
        require(self.input(slot), f"{self} has no input {slot}.")
        return self._block.rely_on(self._desc.inputs[slot][0])

    def emit(self, kind: str, /, *inputs: int | None, **attrs: Any) -> int:
        return self.emit_many(1, kind, *inputs, **attrs)[0]

    def emit_many(
        self, count: int, kind: str, /, *inputs: int | None, **attrs: Any
    ) -> tuple[int, ...]:
        outputs = tuple(itertools.islice(self._block.keys, count))
        self._block.saved.nodes.append(Node(kind, self._name, inputs, outputs, attrs))
        return outputs

    def constant(self, value: Any) -> int:
        if not isinstance(value, float):
            return self.emit("full_int_array", value=value, dtype="int64")
        with np.errstate(over="ignore"):
            dtype = "float32" if float(np.float32(value)) == value else "float64"
        return self.emit("full", shape=[], value=value, dtype=dtype)

    def vector(self, operand: int) -> int:
        """An operand of integers, which may be a list of scalars, as one int64 vector."""
        parts = (self.emit("cast", x, dtype="int64") for x in self._lists.get(operand, [operand]))
        flat = [self.emit("flatten", x, start_axis=0, stop_axis=-1) for x in parts]
        return self.emit("concat", self.emit("builtin.combine", *flat), self.constant(0))

    def refuse_the_rest(self) -> None:
        self.ignore(*_METADATA_ATTRS)
        self.only(**_NEUTRAL_ATTRS)
        for what, names in (("input", self._slots_left), ("attribute", self._attrs_left)):
            for name in names:
                self._block.saved.refuse(f"{text(self.kind)} with the {what} {text(name)}")

    def _value(self, names: list[str], is_list: bool) -> int | None:
        require(is_list or len(names) < 2, f"{self} has {len(names):,} tensors in place of one.")
        keys = list(map(self._block.read, names))
        if not (is_list and keys):
            return next(iter(keys), None)
        self._lists[key := self.emit("builtin.combine", *keys)] = keys
        return key

    def __str__(self) -> str:
        return f"the {text(self.kind)} that makes {text(self._name)}"


class _Block:
    def __init__(self, variables: Mapping[str, VarDesc], version: int) -> None:
        self.saved, self.keys = SavedProgram(), itertools.count(1)
        self._variables, self.version = variables, version
        self._values: dict[str, int] = {}
        """What each buffer holds now. A buffer has the name of its first variable."""
        self._buffers: dict[str, str] = {}
        self._read: set[int] = set()
        self._lacking: dict[int, str] = {}
        """By-products, such as dropout's mask, which are refused only if something reads them."""
        for name, variable in variables.items():
            if variable.persistable:
                self.saved.add_parameter(name, self._write(name), self._meta(name))

    def dtype(self, name: str) -> str:
        with self.saved.refusing():
            return dtype_named(name).name
        return "float32"  # to read on

    def _meta(self, name: str) -> TensorMeta:
        require(name in self._variables, f"{text(name)} is not declared as a dense tensor.")
        return tensor_meta(self._variables[name].shape, self.dtype(self._variables[name].dtype))

    def rely_on(self, name: str) -> TensorMeta:
        key, meta = self.read(name), self._meta(name)
        self.saved.types[key] = meta
        self.saved.ranked.add(key)
        return meta

    def read(self, name: str) -> int:
        if (key := self._values.get(self._buffers.get(name, name))) is None:
            raise InvalidArgumentError(f"the value {text(name)} is read before anything makes it.")
        if key in self._lacking:
            self.saved.refuse(self._lacking[key])
        self._read.add(key)
        return key

    def _write(self, name: str, key: int | None = None) -> int:
        buffer = self._buffers.get(name, name)
        if (old := self._values.get(buffer)) in self._read and old in self.saved.weights:
            self.saved.refuse_change(buffer)
        self._values[buffer] = key = key or next(self.keys)
        return key

    def add_feed_or_fetch(self, desc: OpDesc) -> None:
        names = desc.outputs.get("Out", []) if desc.kind == "feed" else desc.inputs.get("X", [])
        require(len(names) == 1, f"a {desc.kind} has {len(names):,} tensors in place of one.")
        name, column = names[0], OldOp(desc, self).attr("col", int)
        if desc.kind == "feed":
            self.saved.add_input(name, self._write(name), self._meta(name), column)
        else:
            self.saved.add_output(name, self.read(name), column)

    def add(self, desc: OpDesc, rule: Rule | None) -> None:
        op, made = OldOp(desc, self), {}
        if rule:
            results = rule.translate(op)
            op.refuse_the_rest()
            keys = results if isinstance(results, tuple) else (results,)
            made = dict(zip(rule.outputs, keys, strict=True))
        else:
            self.saved.refuse(text(desc.kind))
        for slot, names in desc.outputs.items():
            if slot in made:
                require(len(names) == 1, f"{op} has {len(names):,} outputs in place of one.")
                self._store(op, names[0], made[slot])
            elif f"{slot}*" in made:
                parts = op.emit_many(len(names), "builtin.split", made[f"{slot}*"])
                for name, key in zip(names, parts, strict=True):
                    self._store(op, name, key)
            elif slot not in _STATISTICS:
                cause = text(desc.kind) + (f" with the output {text(slot)}" if rule else "")
                self._lacking |= dict.fromkeys(map(self._write, names), cause)
        if desc.kind == "share_data" and (source := desc.inputs.get("X")):
            for name in desc.outputs.get("Out", ()):
                self._buffers[name] = self._buffers.get(source[0], source[0])

    def _store(self, op: OldOp, name: str, key: int) -> None:
        # Before 2.5 Paddle had no scalars, and gave the shape [1] where it now gives [].
        if name in self._variables and self._variables[name].shape == [1]:
            key = op.emit("flatten", key, start_axis=0, stop_axis=0)
        self._write(name, key)


def translate(program: ProgramDesc, rules: Mapping[str, Rule]) -> SavedProgram:
    block = _Block(program.variables, program.version)
    for desc in program.ops:
        if desc.kind in ("feed", "fetch"):
            block.add_feed_or_fetch(desc)
        else:
            block.add(desc, rules.get(desc.kind))
    for desc in program.nested_ops:
        if desc.kind not in rules:
            block.saved.refuse(text(desc.kind))
    return block.saved
