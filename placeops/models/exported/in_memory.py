"""Reads an ExportedProgram that is in memory. Neither it nor its module is changed or kept."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from placeops.program.storage import mapped
from placeops.registry import (
    DTYPES,
    NotFoundError,
    PlaceopsError,
    require,
    to_numpy,
)

from ..graph import Graph, text
from .archive import Stored
from .signature import Fixed, Input, Signature, Tree, Weight, input_names, output_names, updated
from .whole import graph_of


def read(program: ExportedProgram) -> Graph:
    try:
        return graph_of(program.graph, _signature(program))
    except PlaceopsError as error:
        raise type(error)(f"cannot load the exported program: {error}") from error


def _tree(spec: Any) -> Tree | None:
    if spec.is_leaf():
        return None
    children = spec.children() if hasattr(spec, "children") else spec.children_specs  # torch 2.6
    return Tree(spec.context, list(map(_tree, children)))


def _dtype(name: str, tensor: torch.Tensor) -> str:
    require(tensor.layout == torch.strided, f"{text(name)} is not a dense tensor.")
    if (dtype := str(tensor.dtype).removeprefix("torch.")) not in DTYPES:
        raise NotFoundError(f"{text(name)} has the dtype {dtype}, which is not implemented.")
    return dtype


def _hint(size: Any) -> int:
    """Its value in the example. `int` would fix the size at that, in the caller's program."""
    hint = size if isinstance(size, int) else size.node.hint
    return 2 if hint is None else int(hint)


def _input(name: str, value: Any) -> Input | Fixed:
    if isinstance(value, torch.Tensor):
        example, strides = (list(map(_hint, x)) for x in (value.shape, value.stride()))
        return Input(name, _dtype(name, value), list(map(str, value.shape)), example, strides)
    if isinstance(value, torch.SymInt):
        return Input(name, None, [str(value)], [_hint(value)])
    if not isinstance(value, int | float | str | None):
        raise NotFoundError(f"the input {text(name)} is a {type(value).__name__}: not implemented.")
    return Fixed(name, value)


def _stored(name: str, tensor: torch.Tensor, copies: dict[Hashable, Stored]) -> Stored:
    require(
        type(tensor.data) is torch.Tensor and not tensor.is_meta,
        f"{text(name)} is a {'meta tensor' if tensor.is_meta else type(tensor.data).__name__}.\n"
        "Export the model with plain tensors that have values.",
    )
    dtype, storage = _dtype(name, tensor), (tensor.device, tensor.untyped_storage().data_ptr())
    key = storage, tensor.storage_offset(), tensor.shape, tensor.stride(), dtype, tensor.is_conj()
    if key not in copies:
        copies[key] = Stored(mapped(to_numpy(tensor.detach().cpu())), tensor.stride(), storage)
    return copies[key]


def _signature(program: ExportedProgram) -> Signature:
    call, tensors = program.module_call_graph[0].signature, program.state_dict | program.constants
    names = iter(input_names(_tree(call.in_spec), call.forward_arg_names))
    placeholders, by_node, copies = list[Input | Weight | Fixed](), {}, dict[Hashable, Stored]()
    nodes = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True):
        if (kind := spec.kind.name) in ("PARAMETER", "BUFFER", "CONSTANT_TENSOR"):
            stored = _stored(spec.target, tensors[spec.target], copies)
            placeholders.append(Weight(spec.target, stored, spec.target in program.state_dict))
        elif kind == "USER_INPUT":
            placeholders.append(_input(next(names), node.meta.get("val")))
            by_node[node.name] = placeholders[-1].name
        else:
            raise NotFoundError(f"it has an input of kind {kind}, which is not implemented.")

    def outputs(names: Iterator[str]) -> Iterator[str]:
        for spec in program.graph_signature.output_specs:
            if (kind := spec.kind.name) == "USER_OUTPUT":
                yield next(names)
            elif kind.endswith("MUTATION"):
                yield updated(by_node[spec.target] if kind.startswith("USER") else spec.target)
            else:
                raise NotFoundError(f"it has an output of kind {kind}, which is not implemented.")

    ranges = {
        str(size): (_bound(x.lower), _bound(x.upper))
        for size, x in program.range_constraints.items()
    }
    results = list(outputs(iter(output_names(_tree(call.out_spec)))))
    return Signature(placeholders, results, ranges, getattr(program, "_guards_code", []))


def _bound(number: Any) -> int | None:
    return int(number) if str(number).removeprefix("-").isdigit() else None
