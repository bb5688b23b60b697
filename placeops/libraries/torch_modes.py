"""Dispatch modes, which see every tensor that torch makes, in C++ and in a backward pass too."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.compiler.config
from torch.utils._python_dispatch import TorchDispatchMode  # where torch's manual has it
from torch.utils.flop_counter import flop_registry

from placeops.registry import DebugAllocator, as_dtype

_aten = torch.ops.aten
_EMPTY = {
    _aten.empty,
    _aten.empty_like,
    _aten.new_empty,
    _aten.empty_strided,
    _aten.new_empty_strided,
}
_FILLED = {_aten.zeros, _aten.zeros_like, _aten.new_zeros, _aten.full, _aten.full_like}
_FLOPS_PER_ELEMENT = 32
"""A product does about this many in the time that an elementwise op takes for one element."""


_LIMITS = "recompile_limit", "accumulated_recompile_limit"
IS_RECENT = hasattr(TorchDispatchMode, "ignore_compile_internals") and all(
    hasattr(torch.compiler.config, name) for name in _LIMITS
)
"""An older torch runs a compiled function eagerly under a mode, and after eight shapes."""


def without_recompile_limit() -> AbstractContextManager[Any]:
    """A block in which torch.compile does not fall back to eager, whatever the shapes."""
    limits = dict.fromkeys(_LIMITS, 2**20)
    return torch.compiler.config.patch(limits) if IS_RECENT else nullcontext()


def tensors_in(tree: Any) -> list[Any]:
    if isinstance(tree, list | tuple | dict):
        branches = tree.values() if isinstance(tree, dict) else tree
        return [x for each in branches for x in tensors_in(each)]
    return [tree] if torch.is_tensor(tree) else []


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class Allocating(_Mode):
    """Takes the tensors that a kernel allocates for itself from the checker's allocator."""

    def __init__(self, allocator: DebugAllocator, owns: Callable[[Any], bool]) -> None:
        super().__init__()
        self._allocator, self._owns = allocator, owns

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made, packet = op(*args, **kwargs or {}), getattr(op, "overloadpacket", None)
        if not (packet in _EMPTY or packet in _FILLED) or "out" in (kwargs or ()):
            return made
        is_plain = type(made) is torch.Tensor and self._owns(made) and not made.is_pinned()
        if not (is_plain and made.numel()):
            return made
        order = sorted(range(made.ndim), key=lambda axis: -made.stride(axis))
        if not made.permute(order).is_contiguous():
            return made
        guarded = self._allocator.empty((made.numel(),), as_dtype(made.dtype))
        guarded = guarded.as_strided(made.shape, made.stride())
        return guarded if packet in _EMPTY else guarded.copy_(made)


class Counting(_Mode):
    """Counts the elements that ops make, and for a product, those that would take as long."""

    elements = calls = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made, packet = op(*args, **kwargs or {}), getattr(op, "overloadpacket", None)
        self.calls += 1
        if not getattr(op, "is_view", False):
            self.elements += sum(x.numel() for x in tensors_in(made))
        if "attention" in str(op) or "transformer" in str(op):  # whose scores are never seen
            keys = args[1] if torch.is_tensor(args[1]) else args[0]
            self.elements += args[0].numel() * keys.shape[-2] // 4
        elif packet in flop_registry:
            flops = flop_registry[packet](*args, **kwargs or {}, out_val=made)
            self.elements += flops // _FLOPS_PER_ELEMENT
        return made


with Counting():  # a mode's first op imports the compiler, which each forked child would do again
    torch.empty(0, device="cpu")
