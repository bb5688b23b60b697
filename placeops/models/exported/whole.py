"""Makes a Graph of a whole exported program: its inputs and their checks, weights and branches."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from placeops.registry import UNKNOWN, Array, TensorMeta, as_dtype, is_inexact, require, to_numpy

from ..aten import entries
from ..aten.reader import Probe, merge_elements, nodes_of
from ..graph import Graph, Key, Node
from . import conditions, own_ops
from .retracing import retraced
from .signature import Input, Signature, Symbols, Weight, updated

_ADVICE = 'Export the model without those, or use torch.compile with options={"fallback": "torch"}.'


def graph_of(source: fx.Graph, signature: Signature) -> Graph:
    symbols = Symbols(signature)
    required = list(symbols.conditions())
    graph, stored, names, guards = retraced(source, signature, symbols)
    require(names, "it gives no tensor.")
    Probe().require(_calls(graph), _ADVICE)
    keys = [x.name for x in graph.find_nodes(op="placeholder")]
    given, kept = keys[: len(signature.inputs)], keys[len(signature.inputs) :]
    inputs, size_names, nodes = dict[str, tuple[Key, TensorMeta]](), {}, []
    for x, key in zip(signature.inputs, given, strict=True):
        if x.dtype:
            sizes = [symbols.sizes[each] for each in x.variables]
            size_names[x.name] = [ast.unparse(n) * bool(conditions.variables_of(n)) for n in sizes]
            shape = [
                UNKNOWN if s else n for s, n in zip(size_names[x.name], x.example, strict=True)
            ]
            inputs[x.name] = key, TensorMeta(shape, x.dtype)
        else:
            inputs[x.name] = f"{key}.tensor", TensorMeta((), "int64")
            nodes.append(_node("aten._local_scalar_dense", [f"{key}.tensor"], key))
    nodes += [_checking(signature.inputs, given, [*required, *guards]), *_nodes(graph)]
    key_of = {id(x.stored): key for x, key in zip(stored, kept, strict=True)}
    return Graph(
        inputs,
        {name: x.name for name, x in zip(names, _results(graph), strict=True)},
        {key_of[id(x.stored)]: x.stored.array for x in stored} | dict(_constants(graph)),
        nodes,
        own_ops.convert,
        size_names,
        {
            x.name: key_of[id(x.stored)]
            for x in signature.placeholders
            if isinstance(x, Weight)
            if (x.in_state_dict and is_inexact(x.stored.array.dtype)) or updated(x.name) in names
        },
        {x.name: tuple(x.example) for x in signature.inputs if x.dtype},
    )


def _node(kind: str, inputs: Sequence[Key], output: str, dtype: Any = None, **attrs: Any) -> Node:
    attrs[entries.POSITIONAL] = tuple(map(entries.Input, range(len(inputs))))
    return Node(kind, output, tuple(inputs), (output,), attrs, dtypes=(dtype and as_dtype(dtype),))


def _checking(inputs: Sequence[Input], keys: Sequence[Key], required: list[ast.expr]) -> Node:
    variables, distinct = [x.variables for x in inputs], {ast.unparse(x): x for x in required}
    return _node(conditions.KIND, keys, "inputs", variables=variables, all_of=[*distinct.values()])


def _results(graph: fx.Graph) -> Any:
    return graph.find_nodes(op="output")[0].args[0]


def _branches(node: Any) -> list[fx.Graph]:
    """Those of a `torch.cond`."""
    if node.target is not torch.ops.higher_order.cond:
        return []
    return [getattr(node.graph.owning_module, x.target).graph for x in node.args[1:3]]


def _calls(graph: fx.Graph) -> Iterator[fx.Node]:
    """The nodes that need an entry."""
    for node in graph.nodes:
        for branch in _branches(node):
            yield from _calls(branch)
        if not any(map(_branches, [node, *node.all_input_nodes])):
            yield node


def _constants(graph: fx.Graph) -> Iterator[tuple[Key, Array]]:
    """Those that a decomposition has made."""
    for node in (x for x in _calls(graph) if x.op == "get_attr"):
        if isinstance(value := getattr(node.graph.owning_module, str(node.target)), torch.Tensor):
            yield node.name, to_numpy(value)


def _nodes(graph: fx.Graph) -> list[Node]:
    merge_elements(graph)
    return [x for node in graph.nodes for x in (_cond(node) or nodes_of([node]))]


def _cond(node: Any) -> list[Node]:
    """A node's name is its key, so a branch's placeholders take the names of the operands."""
    branches = []
    for side, graph in enumerate(_branches(node)):
        operands = iter(node.args[3])
        for each in graph.nodes:
            own = f"{node.name}.{side}.{each.name}"
            each.name = getattr(next(operands), "name", own) if each.op == "placeholder" else own
        nodes = _nodes(graph)
        for x in node.users:
            require(isinstance(x.meta["val"], torch.Tensor), "torch.cond must give tensors.")
            result = _results(graph)[x.args[1]]
            nodes.append(_node("aten.alias", [result.name], x.name, x.meta["val"].dtype))
        branches.append(nodes)
    if not branches:
        return []
    key, before = node.args[0].name, []
    if not isinstance(node.args[0].meta["val"], torch.Tensor):  # a condition on sizes
        before.append(_node("aten.scalar_tensor", [key], key := f"{node.name}.condition", "bool"))
    outputs = tuple(x.name for x in node.users)
    return [*before, Node("cond", node.name, (key,), outputs, {}, branches=tuple(branches))]
