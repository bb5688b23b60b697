"""The options of the back end."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from placeops.program.precision import check_precision
from placeops.registry import InvalidArgumentError, Place, require, unknown_name
from placeops.registry.internal import brief, parse_place

from .exchange import home_of

_NAMES = ("place", "precision", "fallback")


def device_in(graph: fx.Graph) -> torch.device:
    """A graph on a GPU may have some small tensors on the host."""
    values = (node.meta.get("val") for node in graph.nodes)
    devices = (x.device for x in values if isinstance(x, torch.Tensor))
    return next((each for each in devices if each.type == "cuda"), torch.device("cpu"))


class Options(NamedTuple):
    place: Place | None
    precision: str | None
    fallback: str | None
    """As for `run_op`: where the calls go that the place has no kernel for."""
    torch_may_run: bool

    @classmethod
    def of(cls, given: Mapping[str, Any], mode: str | None) -> "Options":
        require(mode in (None, "default"), f"the mode {brief(mode)} is Inductor's; leave it out.")
        for name in given.keys() - _NAMES:
            raise InvalidArgumentError(unknown_name("option", name, _NAMES, "docs/torch.md"))
        place, precision, fallback = map(given.get, _NAMES)
        check_precision(precision)
        require(
            fallback in (None, "cpu", "torch"),
            f"fallback must be 'cpu', 'torch' or None, got {brief(fallback)}.",
        )
        place = None if place is None else parse_place(place)
        return cls(place, precision, fallback and "cpu", fallback == "torch")

    def leaves_home(self, graph: fx.Graph) -> bool:
        """Whether the graph runs where torch cannot hold its values."""
        return self.place not in (None, home_of(device_in(graph)))
