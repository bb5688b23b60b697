"""Turns the JSON in a .pt2 file into an FX graph that calls nothing but operators on tensors.

None of the file's names goes into that graph, since FX makes source code from them.
"""

import json
import math
import operator
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx

from placeops.registry import (
    InvalidArgumentError,
    NotFoundError,
    PlaceopsError,
    listed,
    reason_of,
    require,
)

from ..graph import Graph, text
from . import own_ops
from .archive import Archive, Stored, dtype_name
from .conditions import applied
from .signature import Fixed, Input, Signature, Tree, Weight, input_names, output_names, updated
from .whole import graph_of

_ON_SIZES = {
    f"{prefix}.{name}": partial(applied, getattr(module, name))
    for prefix, module, names in [
        ("_operator", operator, "add sub mul floordiv truediv mod pow neg pos lshift rshift"),
        ("_operator", operator, "eq ne lt le gt ge and_ or_"),
        ("math", math, "trunc floor ceil"),
        ("torch", torch, "sym_int sym_float sym_not sym_ite sym_max sym_min sym_sqrt"),
    ]
    for name in names.split()
}
_ON_SIZES["torch._sym_sqrt"] = _ON_SIZES["torch.sym_sqrt"]
_HIGHER_ORDER = ("cond", "wrap_with_autocast", "wrap_with_set_grad_enabled")
_OPERATOR = re.compile(r"torch\.ops\.(aten|prims|placeops|placeops_user|higher_order)\.(.+)")
_WITH_NO_TENSOR = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")
_MEMORY_FORMATS = ("contiguous_format", "channels_last", "channels_last_3d", "preserve_format")
_STRIDED, _POSITIONAL = 7, 1


def read(path: Path) -> Graph:
    try:
        require(not path.exists() or path.is_file(), "it is not a regular file.")
        with zipfile.ZipFile(path) as file:
            archive = Archive(file, path.stat().st_size)
            program = archive.program()
            tensors = archive.tensors()
        graph = _Decoder().whole(program["graph_module"]["graph"])
        return graph_of(graph, _signature(program, tensors))
    except OSError:
        raise
    except PlaceopsError as error:
        raise type(error)(f"cannot load {text(path)}: {error}") from error
    except Exception as error:  # zipfile, json and torch have their own, for what a file may hold
        raise InvalidArgumentError(
            f"cannot load {text(path)}: it is damaged, cut short or no .pt2 file.\n"
            f"{text(reason_of(error))}"
        ) from error


def _only(union: Mapping[str, Any]) -> tuple[str, Any]:
    ((kind, value),) = union.items()
    return kind, value


def _operator(target: str) -> Any:
    """None unless it is in torch's dispatcher, and computes with tensors or checks a size."""
    if not (match := _OPERATOR.fullmatch(target)):
        return _ON_SIZES.get(target)
    namespace, name = match.groups()
    if namespace == "higher_order":
        return getattr(torch.ops.higher_order, name) if name in _HIGHER_ORDER else None
    name, _, overload = name.partition(".")
    if namespace.startswith("placeops"):
        own_ops.define(name)
    try:
        packet = getattr(getattr(torch.ops, namespace), name)
        if overload not in packet.overloads() or name == "from_file":
            return None
        # This raises for TorchScript's own, such as `save`, which would run even on fake tensors.
        (found := getattr(packet, overload)).has_kernel_for_dispatch_key(torch.DispatchKey.CPU)
    except (AttributeError, RuntimeError):
        return None
    return found if "Tensor" in str(found._schema) or name in _WITH_NO_TENSOR else None


class _Decoder:
    def __init__(self) -> None:
        self._refused = set[str]()

    def whole(self, source: Any) -> fx.Graph:
        graph = self._graph(source)
        if self._refused:
            names = listed(sorted(self._refused), 100)
            raise NotFoundError(f"it uses what is not implemented:\n{names}.")
        return graph

    def _graph(self, source: Any) -> fx.Graph:
        graph, values = fx.Graph(), dict[str, fx.Node]()

        def define(result: Any, node: fx.Node) -> None:
            kind, value = _only(result)
            if kind == "as_tensors":
                unpack([{"as_tensor": x} for x in value], node)
            elif kind == "as_sym_ints":
                unpack([{"as_sym_int": x} for x in value], node)
            elif isinstance(value, dict) and (name := value.get("name", value.get("as_name"))):
                values[name] = node

        def unpack(results: Any, node: fx.Node) -> None:
            for position, each in enumerate(results):
                define(each, graph.call_function(operator.getitem, (node, position)))

        for position, each in enumerate(source["inputs"]):
            define(each, graph.placeholder(f"input_{position}"))
        for call in source["nodes"]:
            target, results = call["target"], call["outputs"]
            if (function := _operator(target)) is None:
                self._refused.add(text(target.removeprefix("torch.ops.")))
            is_higher, args, kwargs = ".higher_order." in target, [], {}
            for each in call["inputs"]:
                value = self._argument(*_only(each["arg"]), values)
                if each.get("kind") == _POSITIONAL or is_higher or target in _ON_SIZES:
                    args.append(value)
                else:
                    kwargs[each["name"]] = value
            node = graph.create_node("call_function", function or id, tuple(args), kwargs, "call")
            if len(results) == 1 and not (is_higher and "as_tensors" not in results[0]):
                define(results[0], node)
            else:
                unpack(results, node)
        graph.output(tuple(self._argument(*_only(x), values) for x in source["outputs"]))
        return graph

    def _argument(self, kind: str, value: Any, values: Mapping[str, fx.Node]) -> Any:
        match kind.removeprefix("as_"):
            case "tensor" | "name":
                name = value if kind == "as_name" else value["name"]
                require(name in values, f"the value {text(name)} is read before anything makes it.")
                return values[name]
            case "sym_int" | "sym_float" | "sym_bool" | "optional_tensor":
                return self._argument(*_only(value), values)
            case (
                "tensors" | "optional_tensors" | "ints" | "floats" | "bools" | "strings"
                | "sym_ints" | "sym_floats" | "sym_bools"
            ):  # fmt: skip
                return [self._argument(kind[:-1], x, values) for x in value]
            case "int" | "float" | "bool" | "string" as scalar:
                return {"int": int, "float": float, "bool": bool, "string": str}[scalar](value)
            case "complex":
                return complex(float(value["real"]), float(value["imag"]))
            case "scalar_type":
                return getattr(torch, dtype_name(value))
            case "memory_format":
                return getattr(torch, _MEMORY_FORMATS[value - 1])
            case "layout" if value == _STRIDED:
                return torch.strided
            case "device":
                return torch.device("cpu")
            case "graph":
                return self._graph(value["graph"])
            case "none":
                return None
        self._refused.add(f"an argument of kind {text(kind)}")
        return None


def _tree(spec: Any, fields: Mapping[str, Any]) -> Tree | None:
    if spec["type"] is None:
        return None
    context = spec["context"]
    if spec["type"] == "collections.namedtuple":
        context = fields.get(context, {}).get("field_names")
    elif isinstance(context, str):
        try:
            context = json.loads(context)
        except ValueError:  # a registered class may write anything
            context = None
    return Tree(context, [_tree(x, fields) for x in spec["children_spec"]])


def _size(size: Any) -> tuple[str, int]:
    """Its expression, and its value in the example."""
    kind, value = _only(size)
    if kind == "as_int":
        return str(int(value)), int(value)
    return value["expr_str"], int(value["hint"]["as_int"]) if value.get("hint") else 2


def _input(name: str, argument: Any, graph: Any) -> Input | Fixed:
    kind, value = _only(argument)
    if kind == "as_tensor":
        meta = graph["tensor_values"][value["name"]]
        require(meta["layout"] == _STRIDED, f"the input {text(name)} is not a dense tensor.")
        sizes, strides = (list(map(_size, meta[each])) for each in ("sizes", "strides"))
        texts, example = [x for x, _ in sizes], [x for _, x in sizes]
        return Input(name, dtype_name(meta["dtype"]), texts, example, [x for _, x in strides])
    if kind == "as_sym_int":
        size, hint = _size(graph["sym_int_values"][value["as_name"]])
        return Input(name, None, [size], [hint])
    if kind not in ("as_none", "as_int", "as_float", "as_bool", "as_string"):
        raise NotFoundError(f"the input {text(name)} is of kind {text(kind)}: not implemented.")
    return Fixed(name, None if kind == "as_none" else value)


def _signature(program: Any, tensors: Mapping[str, Stored]) -> Signature:
    module = program["graph_module"]
    graph, call = module["graph"], module["module_call_graph"][0]["signature"]
    fields = module.get("treespec_namedtuple_fields", {})
    takes, gives = (_tree(json.loads(call[x])[1], fields) for x in ("in_spec", "out_spec"))
    names = iter(input_names(takes, call.get("forward_arg_names")))
    placeholders, by_node = list[Input | Weight | Fixed](), {}
    for spec, argument in zip(module["signature"]["input_specs"], graph["inputs"], strict=True):
        kind, value = _only(spec)
        if kind in ("parameter", "buffer", "tensor_constant"):
            name = value[f"{kind}_name"]
            require(name in tensors, f"it does not hold the tensor {text(name)}.")
            is_saved = kind == "parameter" or bool(value.get("persistent"))
            placeholders.append(Weight(name, tensors[name], is_saved))
        elif kind in ("user_input", "constant_input"):
            placeholders.append(_input(next(names), argument, graph))
            by_node[argument.get("as_tensor", {}).get("name")] = placeholders[-1].name
        else:
            raise NotFoundError(f"it has an input of kind {text(kind)}, which is not implemented.")

    def outputs(names: Iterator[str]) -> Iterator[str]:
        for kind, value in map(_only, module["signature"]["output_specs"]):
            if kind == "user_output":
                yield next(names)
            elif kind == "user_input_mutation":
                yield updated(by_node[value["user_input_name"]])
            elif kind in ("buffer_mutation", "parameter_mutation"):
                yield updated(value[kind.replace("mutation", "name")])
            else:
                raise NotFoundError(f"it has an output of kind {text(kind)}: not implemented.")

    ranges = {k: (x["min_val"], x["max_val"]) for k, x in program["range_constraints"].items()}
    guards = program.get("guards_code", [])
    return Signature(placeholders, list(outputs(iter(output_names(gives)))), ranges, guards)
