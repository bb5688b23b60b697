"""Edits the joint graph of a forward and a backward pass, before torch chooses what to save."""

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from placeops.models.aten.entries import ENTRIES
from placeops.models.aten.reader import (
    ATTRIBUTES,
    Probe,
    argument_names,
    arguments_of,
    is_element,
    kind_of,
    may_draw,
    unread_arguments,
)


def prepare_gradients(graph: fx.Graph, probe: Probe) -> None:
    for node in graph.nodes:
        if node.op == "get_attr" and "val" not in node.meta:  # as in torch 2.6
            node.meta["val"] = getattr(graph.owning_module, node.target)
        if kind_of(node.target) not in ENTRIES:
            continue
        if "rstd" in (arguments := arguments_of(node)):
            _find_epsilon(node, arguments["rstd"])
        if (unread := unread_arguments(node)) and not probe(node).refusal:
            _drop(node, unread)
    graph.eliminate_dead_code()
    for node in graph.nodes:
        # A checkpoint would draw it again, and the backward pass has another seed.
        if may_draw(node) and probe(node).is_random:
            for each in (node, *filter(is_element, node.users)):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _find_epsilon(node: fx.Node, statistic: fx.Node) -> None:
    """A norm's grad op takes the epsilon, which torch gives only to the forward operator."""
    while statistic.all_input_nodes:
        statistic = statistic.all_input_nodes[0]
        if f"{kind_of(statistic.target)}_backward" == kind_of(node.target):
            node.meta[ATTRIBUTES] = {"eps": arguments_of(statistic)["eps"]}
            return


def _drop(node: fx.Node, names: set[str]) -> None:
    for position, name in enumerate(argument_names(node)):
        if name in names and position < len(node.args):
            node.update_arg(position, None)
