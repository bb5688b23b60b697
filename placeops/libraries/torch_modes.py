"""Dispatch modes, which see every tensor that torch makes, in C++ and in a backward pass too."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._dynamo  # a mode's first op would import it, and so would each forked child
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from placeops.registry import DebugAllocator, as_dtype

_aten = torch.ops.aten
_EMPTY = {_aten.empty, _aten.empty_like, _aten.new_empty, _aten.empty_strided}
_FILLED = {_aten.zeros, _aten.zeros_like, _aten.new_zeros, _aten.full, _aten.full_like}
_FLOPS_PER_ELEMENT = 32
"""A product does about this many in the time that an elementwise op takes for one element."""


def without_recompile_limit() -> AbstractContextManager[Any]:
    """After eight shapes torch.compile would run eagerly, and its code would go unchecked."""
    limits = dict.fromkeys(["cache_size_limit", "accumulated_cache_size_limit"], 2**20)
    block: AbstractContextManager[Any] = torch._dynamo.config.patch(limits)
    return block


class _Mode(TorchDispatchMode):
    IS_USABLE = hasattr(TorchDispatchMode, "ignore_compile_internals")
    """Without that method, a compiled function would run eagerly, and so not be what is checked."""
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

    elements = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made, packet = op(*args, **kwargs or {}), getattr(op, "overloadpacket", None)
        if not getattr(op, "is_view", False):
            self.elements += sum(x.numel() for x in tree_leaves(made) if torch.is_tensor(x))
        if "attention" in str(op) or "transformer" in str(op):  # whose scores are never seen
            keys = args[1] if torch.is_tensor(args[1]) else args[0]
            self.elements += args[0].numel() * keys.shape[-2] // 4
        elif packet in flop_registry:
            flops = flop_registry[packet](*args, **kwargs or {}, out_val=made)
            self.elements += flops // _FLOPS_PER_ELEMENT
        return made
