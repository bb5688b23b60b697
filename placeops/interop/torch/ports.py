"""How a value passes between torch and a region: a tensor, a number, or what stays on a place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from placeops.models.aten.entries import ENTRIES, POSITIONAL, Input
from placeops.models.aten.reader import hint, meta_of, size_names
from placeops.models.graph import Node
from placeops.models.lowering.common import host_number
from placeops.models.lowering.table import Call
from placeops.program import Tensor
from placeops.registry import UNKNOWN, Array, TensorMeta, to_numpy, to_place

from .call import numpy_dtype
from .exchange import as_array, as_tensor, home_of


@ENTRIES.entry("region.input")
def _input(x: Tensor, order: Sequence[int] | None) -> Any:
    if order is not None:
        return x.transpose(order) if order else x
    # An integer comes as the shape of an empty array, which makes it a symbol.
    return x.shape[1] - x.shape[2] if x.ndim else host_number(x)


@ENTRIES.entry("region.result")
def _result(x: Any, order: Sequence[int], *, call: Call) -> Any:
    if not isinstance(x, Tensor):
        return call.constant(x, "int64" if isinstance(x, int) else "float64")
    x = x.transpose(order) if order else x
    return x if call.tracer.op_behind_views(x) else x.copy()  # torch expects no alias of an input


class Port(NamedTuple):
    """A value that enters or leaves. A tensor does so with its axes in their order in memory."""

    name: str
    value: Any
    order: tuple[int, ...] = ()
    """Empty for the usual order."""

    @classmethod
    def of(cls, node: fx.Node) -> "Port":
        if not isinstance(value := node.meta["val"], torch.Tensor):
            return cls(node.name, value)
        strides = [1 << 62 if (x := hint(each)) is None else x for each in value.stride()]
        order = sorted(range(value.ndim), key=lambda k: -strides[k])
        moved = [k for k in order if hint(value.shape[k]) != 1 and strides[k]]
        return cls(node.name, value, () if moved == sorted(moved) else tuple(order))

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, torch.Tensor)

    @property
    def key(self) -> str:
        return f"{self.name} in memory"

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(map(self.order.index, range(len(self.order))))

    def declared(self) -> tuple[TensorMeta, Sequence[str]]:
        """Its type as an input, and the names of its sizes."""
        if self.is_tensor:
            meta, names = meta_of(self.value), size_names(self.value)
            order = self.order or range(meta.ndim)
            return TensorMeta([meta.shape[k] for k in order], meta.dtype), [names[k] for k in order]
        if isinstance(self.value, int | torch.SymInt):
            return TensorMeta((0, UNKNOWN, UNKNOWN), "float32"), ["", str(self.value), ""]
        return TensorMeta(
            (), "float64" if isinstance(self.value, float | torch.SymFloat) else bool
        ), []

    def entering(self) -> Node:
        attrs = {POSITIONAL: (Input(0), self.inverse if self.is_tensor else None)}
        return Node("region.input", self.name, (self.key,), (self.name,), attrs)

    def leaving(self) -> Node:
        attrs = {POSITIONAL: (Input(0), self.order)}
        return Node("region.result", self.name, (self.name,), (self.key,), attrs)

    def array(self, x: Any) -> Array:
        if isinstance(x, OnPlace):
            return x.array
        if not self.is_tensor:
            is_integer = type(x) is int
            return np.empty((0, max(x, 0), max(-x, 0)), "float32") if is_integer else np.array(x)
        return as_array(x.detach().permute(self.order) if self.order else x.detach())

    def result(self, array: Array) -> Any:
        if not self.is_tensor:
            return to_numpy(array).item()
        array = to_place(array, home_of(device := self.value.device))
        # A device may have held int64 as int32.
        x = as_tensor(array.astype(numpy_dtype(self.value.dtype), copy=False), device)
        return x.permute(self.inverse).detach() if self.order else x


class OnPlace(torch.Tensor):
    """What autograd saves for a value that stays on the place. It has no memory in torch.

    Any other reader than the backward pass, such as a hook that offloads it, gets a copy.
    """

    array: Array
    port: Port

    def __new__(cls, array: Array, port: Port) -> Any:
        like = port.value
        made = torch.Tensor._make_wrapper_subclass(
            cls, array.shape, dtype=like.dtype, device=like.device
        )
        made.array, made.port = array, port
        return made

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.aten.detach.default:
            return cls(args[0].array, args[0].port)

        def copied(x: Any) -> Any:
            return x.port.result(x.array) if isinstance(x, cls) else x

        args, kwargs = fx.node.map_aggregate((args, kwargs or {}), copied)
        return function(*args, **kwargs)
