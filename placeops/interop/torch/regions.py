"""Runs a stretch of a graph's nodes as a Model, on torch's tensors."""

import itertools
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from placeops.models import Model
from placeops.models.aten.entries import convert
from placeops.models.aten.reader import Probe, arguments_of, hint, is_element, meta_of, nodes_of
from placeops.models.graph import Graph
from placeops.program.folding import DerivedConstants
from placeops.registry import UNKNOWN, require
from placeops.registry.internal import HOST

from .exchange import as_torch_kernel, home_of, shared_with
from .options import Options
from .ports import OnPlace, Port
from .weights import Freezer, Weight, weights_among

_DERIVED = DerivedConstants()
"""One for all regions, since several graphs may fold the same weight."""


def _is_read_by_offset(node: fx.Node) -> bool:
    """Whether as_strided counts from the start of its storage. torch has no guard on the offset."""
    return any(
        arguments_of(x).get("storage_offset") is not None
        or (getattr(x.target, "is_view", False) and _is_read_by_offset(x))
        for x in node.users
        if x.args and x.args[0] is node
    )


def _reads_in_place(reader: fx.Node, weight: fx.Node) -> bool:
    """Whether the cpu packs nothing for it: a lookup, or a linear layer on one row of float32."""
    aten, x = torch.ops.aten, weight.meta["val"]
    if reader.target is aten.permute.default and x.dtype == torch.float32 and x.is_contiguous():
        return reader.args[1] == [1, 0] and all(
            each.target in (aten.mm.default, aten.addmm.default)
            and each.args[-1] is reader
            and meta_of(each.meta["val"]).shape[0] == 1
            for each in reader.users
        )
    return reader.target is aten.embedding.default


class Setting(NamedTuple):
    """What the regions of one graph have in common."""

    options: Options
    probe: Probe
    device: torch.device
    is_training: bool
    staying: Collection[str]
    """The names of what the forward pass leaves on the place, for the backward pass."""


class _Built(NamedTuple):
    model: Model
    constants: dict[int, weakref.ref[Weight]]
    """By their positions among the region's inputs."""


class Region:
    def __init__(
        self,
        setting: Setting,
        inputs: Sequence[fx.Node],
        nodes: Sequence[fx.Node],
        results: Sequence[fx.Node],
        mutated: Collection[fx.Node],
    ) -> None:
        def port(node: fx.Node) -> Port:
            found = Port.of(node)
            return found._replace(order=()) if node.name in setting.staying else found

        self._setting, self._place = setting, setting.options.place or home_of(setting.device)
        self._inputs, self._results = list(map(port, inputs)), list(map(port, results))
        # A checkpoint must draw the same numbers with and without autograd, where names differ.
        draws = [x.name for x in nodes if not is_element(x) and setting.probe(x).is_random]
        streams, self._is_random = dict(zip(draws, itertools.count())), bool(draws)
        self._nodes = [x._replace(stream=streams.get(x.name)) for x in nodes_of(nodes)]
        self._weighed = [
            k
            for k, x in enumerate(inputs)
            if x not in mutated and x.name not in setting.staying and self._may_be_kept(x)
        ]
        """The positions of the inputs that may be weights."""
        self._fixed = {k for k, x in enumerate(inputs) if x.op == "get_attr"}
        self._offsets = {
            k: hint(x.meta["val"].storage_offset())
            for k, x in enumerate(inputs)
            if x.name not in setting.staying and _is_read_by_offset(x)
        }
        self._freezer = Freezer(setting.is_training)
        self._built: _Built | None = None

    def _may_be_kept(self, node: fx.Node) -> bool:
        """Whether an input could be worth hashing."""
        x = node.meta["val"]
        if not (isinstance(x, torch.Tensor) and x.is_cpu and UNKNOWN not in meta_of(x).shape):
            return False
        return not (self._place == HOST and all(_reads_in_place(x, node) for x in node.users))

    def run(self, *inputs: Any) -> list[Any]:
        with shared_with(self._setting.device):
            results: list[Any] = as_torch_kernel("torch.compile", self._run, inputs)
        return results

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        staying, previous = self._setting.staying, self._built  # which holds what is still good
        require(
            all(inputs[k].storage_offset() == offset for k, offset in self._offsets.items()),
            "as_strided was compiled for an input at another storage offset; pass a clone of it.",
        )
        arrays = list(map(Port.array, self._inputs, inputs))
        weights = weights_among({k: (inputs[k], arrays[k]) for k in self._weighed}, self._fixed)
        # A device keeps each upload anyway, and the backward pass reads it as it is.
        is_plain = self._setting.is_training and self._place != HOST
        constants = {} if is_plain else self._freezer.choose(weights)
        built = previous
        if built is None or {k: x() for k, x in built.constants.items()} != constants:
            built = self._built = self._build(constants)
        given = [
            weights[k].on(self._place) if k in weights else x
            for k, x in enumerate(arrays)
            if k not in constants
        ]
        # From torch's generator, so that manual_seed and checkpoints repeat it.
        seed = torch.randint(2**62, (), device="cpu").item() if self._is_random else None
        fallback = self._setting.options.fallback
        made = built.model.run(given, place=self._place, fallback=fallback, seed=seed).values()
        return [
            OnPlace(x, port) if port.name in staying else port.result(x)
            for port, x in zip(self._results, made, strict=True)
        ]

    def _build(self, constants: dict[int, Weight]) -> _Built:
        live = {x.name: x for k, x in enumerate(self._inputs) if k not in constants}
        graph = Graph(
            inputs={name: (x.key, x.declared()[0]) for name, x in live.items()},
            outputs={x.name: x.key for x in self._results},
            weights={self._inputs[k].key: x.array for k, x in constants.items()},
            nodes=[
                *map(Port.entering, self._inputs),
                *self._nodes,
                *map(Port.leaving, self._results),
            ],
            convert=convert,
            size_names={name: x.declared()[1] for name, x in live.items()},
        )
        model = Model(graph, precision=self._setting.options.precision, derived=_DERIVED)
        # torch keeps a compiled graph after its module has gone, and the copies must go with that.
        return _Built(model, {k: weakref.ref(x, self._forget) for k, x in constants.items()})

    def _forget(self, reference: weakref.ref[Weight]) -> None:
        if (built := self._built) and any(x is reference for x in built.constants.values()):
            self._built = None
