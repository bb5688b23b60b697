"""Splits a graph between our Programs and torch, and puts the parts together as one function.

torch keeps what computes nothing: the views that lead to a result, so that it has eager's strides
and aliases, and the copies into mutated inputs. With a fallback, it also runs what we lack.
"""

import operator
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from placeops.models.aten.reader import Probe, is_element, merge_elements, schema_of

from .regions import Region, Setting


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | tuple | list)


def _is_mutation(node: fx.Node) -> bool:
    return bool((schema := schema_of(node.target)) and schema.is_mutable)


def _mutated(graph: fx.Graph) -> list[Any]:
    return [node.args[0] for node in graph.nodes if _is_mutation(node)]


def _is_free(node: fx.Node) -> bool:
    """Whether it is a view, or works on numbers."""
    if is_element(node):
        return _is_free(node.args[0])
    return getattr(node.target, "is_view", False) or not _is_tensor(node)


def _base_of(node: fx.Node) -> fx.Node:
    is_view = node.op == "call_function" and _is_tensor(node) and _is_free(node)
    return _base_of(node.args[0]) if is_view else node


def _is_size(node: fx.Node) -> bool:
    return node.target in (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default)


def _is_host_scalar(node: fx.Node, dtype: torch.dtype | None = None) -> bool:
    x = node.meta.get("val")
    return isinstance(x, torch.Tensor) and x.is_cpu and not x.ndim and dtype in (None, x.dtype)


def _given_in(graph: fx.Graph) -> tuple[set[fx.Node], set[fx.Node]]:
    """The inputs with what follows from them at no cost, and of that the arithmetic on scalars.

    torch passes a Python float that changes as a float64 scalar, which few devices hold. A graph
    that has one leaves that arithmetic to torch.
    """
    given, scalars = {x for x in graph.nodes if x.op != "call_function"}, set[fx.Node]()
    has_floats = any(_is_host_scalar(x, torch.float64) for x in given)
    for node in graph.nodes:
        if node not in given and given.issuperset(inputs := node.all_input_nodes):
            if has_floats and all(map(_is_host_scalar, [node, *inputs])):
                scalars.add(node)
            if node in scalars or _is_free(node):
                given.add(node)
    return given, scalars


def _narrow_floats(graph: fx.Graph) -> None:
    """Such a scalar is rounded where it meets a narrower tensor. Let torch do that too."""
    for node in graph.nodes:
        x = node.meta.get("val")
        is_narrow = isinstance(x, torch.Tensor) and x.is_floating_point() and x.itemsize < 8
        if is_narrow and x.ndim:
            for each in node.all_input_nodes:
                if _is_host_scalar(each, torch.float64):
                    with graph.inserting_before(node):
                        cast = torch.ops.prims.convert_element_type.default
                        narrow = graph.call_function(cast, (each, torch.float32))
                    narrow.meta["val"] = torch.empty((), dtype=torch.float32, device="cpu")
                    node.replace_input_with(each, narrow)


class Sides:
    """Which nodes torch runs, and which we do. A view or a size may be on both sides."""

    def __init__(
        self, graph: fx.Graph, probe: Probe, shown: int = 0, may_stay: Collection[str] = ()
    ) -> None:
        """Of the results after the first `shown`, those in `may_stay` need not reach torch."""
        merge_elements(graph)
        _narrow_floats(graph)
        *nodes, output = graph.nodes
        self.theirs, self.ours = {output}, set[fx.Node]()
        self.staying, self.lacking = set[str](), set[str]()
        (given, scalars), results = _given_in(graph), output.args[0]
        saved = {x for x in nodes if x.name in may_stay and _is_tensor(x)}
        saved -= {*results[:shown], *given}
        for node in reversed(nodes):
            readers = self.theirs.intersection(node.users)
            we_read = not self.ours.isdisjoint(node.users)
            is_effect = _is_mutation(node) or not node.users  # such as an assertion
            if node.op != "call_function" or is_effect or node in scalars:
                self.theirs.add(node)
            elif refusal := probe(node).refusal:
                self.theirs.add(node)
                if not (_is_free(node) and (node in given or not we_read)):
                    self.lacking.add(refusal)
            elif node in saved and readers == {output}:
                self.staying.add(node.name)
                self.ours.add(node)
            else:
                # torch would need all of a tensor, only to read its size.
                is_theirs = _is_free(node) and (node in given or not _is_size(node))
                if readers and is_theirs:
                    self.theirs.add(node)
                if we_read or not is_theirs:
                    self.ours.add(node)

    def read_only_by_us(self) -> set[str]:
        inputs = (x for x in self.theirs if x.op == "placeholder")
        return {x.name for x in inputs if self.theirs.isdisjoint(x.users)}


def save_before_mutation(graph: fx.Graph, shown: int) -> None:
    """torch may save an input in place of its clone, though the graph then writes to that input."""
    output, written = graph.output_node(), _mutated(graph)
    results = list(output.args[0])
    for position, node in enumerate(results[shown:], shown):
        if isinstance(node, fx.Node) and _base_of(node) in written:
            with graph.inserting_before(output):
                results[position] = graph.call_function(torch.ops.aten.clone.default, (node,))
            results[position].meta["val"] = node.meta["val"]
    output.args = (results,)


def assembled(module: fx.GraphModule, sides: Sides, setting: Setting) -> Any:
    """A function like the module, in which torch's nodes and our regions take turns."""
    ours, theirs = _turns(module.graph, sides)
    turn_of = {node: turn for turn, nodes in ours.items() for node in nodes}
    mutated = _mutated(module.graph)
    graph, values = fx.Graph(), dict[fx.Node, fx.Node]()

    def is_result(node: fx.Node) -> bool:
        later = (x in sides.theirs or turn_of[x] > turn_of[node] for x in node.users)
        return node not in sides.theirs and any(later)

    for turn in sorted({*ours, *theirs}):
        for node in theirs[turn]:
            values[node] = graph.node_copy(node, values.__getitem__)
        if nodes := ours[turn]:
            read = (x for node in nodes for x in node.all_input_nodes if turn_of.get(x) != turn)
            inputs, results = list(dict.fromkeys(read)), list(filter(is_result, nodes))
            region = Region(setting, inputs, nodes, results, mutated)
            made = graph.call_function(region.run, tuple(map(values.__getitem__, inputs)))
            for k, node in enumerate(results):
                values[node] = graph.call_function(operator.getitem, (made, k))
    return fx.GraphModule(module, graph).forward


def _turns(graph: fx.Graph, sides: Sides) -> tuple[dict[int, list[fx.Node]], ...]:
    """Our nodes and torch's, by the earliest turn in which each can run. torch goes first."""
    ours, theirs = dict[fx.Node, int](), dict[fx.Node, int]()
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if node in sides.ours:
            turns = (ours[x] if x in ours else theirs[x] for x in inputs)
            ours[node] = max(turns, default=0)
        if node.op == "output" or _is_mutation(node):  # after all that reads the old values
            theirs[node] = len(graph.nodes)
        elif node in sides.theirs:
            turns = (theirs[x] if x in theirs else ours[x] + 1 for x in inputs)
            theirs[node] = max(turns, default=0)
    groups: tuple[dict[int, list[fx.Node]], ...] = defaultdict(list), defaultdict(list)
    for group, side in zip(groups, (ours, theirs), strict=True):
        for node, turn in side.items():
            group[turn].append(node)
    return groups
