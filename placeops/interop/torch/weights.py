"""Tells whether a parameter has changed, so that what was packed or uploaded for it can be kept.

It hashes the memory. torch's version counter misses a write through `.data` or a NumPy view, and
the step of a fused optimizer.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils.weak import WeakIdKeyDictionary

from placeops.program.constants import Copy, resident
from placeops.program.storage import borrowed
from placeops.registry import Array, Place
from placeops.registry.internal import plan_cache, stores


@dataclass(eq=False)
class Weight:
    """One version of a tensor's values. It lives until the tensor is freed or changes."""

    array: NDArray[Any]
    """The tensor's own memory, which counts as a constant for as long as it has this digest."""
    digest: int
    _copies: dict[Hashable, Copy] = field(default_factory=dict)

    def on(self, place: Place) -> Array:
        if not stores(place.device, self.array.dtype):
            return self.array
        if (key := (place, plan_cache.generation)) not in self._copies:
            self._copies[key] = resident(self.array, place, once=False)
        return self._copies[key].array


_owned = WeakIdKeyDictionary()
_by_memory: weakref.WeakValueDictionary[Hashable, Weight] = weakref.WeakValueDictionary()
"""A backward pass may get only a view of a parameter."""


def is_state(tensor: torch.Tensor) -> bool:
    """Whether it is a module's parameter or buffer, which dynamo marks."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def weight_of(tensor: torch.Tensor, array: NDArray[Any], is_owner: bool) -> Weight | None:
    """The present version of a tensor, of which the array is a view that does not keep it alive."""
    import xxhash  # only here: CUDA tensors are never hashed

    weight = _by_memory.get(key := (tensor.data_ptr(), array.shape, array.dtype))
    if not ((weight or is_owner) and array.flags.c_contiguous and array.flags.aligned):
        return None
    digest = xxhash.xxh3_128_intdigest(array.reshape(-1).view("u1").data)
    if weight is None or weight.digest != digest:
        if not is_owner:
            return None
        weight = _by_memory[key] = Weight(borrowed(array), digest)
    if is_owner:
        _owned[tensor] = weight
    return weight


class Freezer:
    """Chooses which of a region's weights are constants, which the passes may fold and pack.

    One that changes becomes an input, until it has been steady for a while. That takes longer
    each time, since every new choice costs a trace.
    """

    def __init__(self) -> None:
        self._calls, self._patience = 0, 4
        self._seen: dict[int, tuple[weakref.ref[Weight], int]] = {}
        """Each input's latest version, and the call from which it may be a constant."""

    def choose(self, weights: dict[int, Weight], trained: set[int]) -> dict[int, Weight]:
        """`trained` are the inputs that are expected to change."""
        now, before = self._calls, self._seen
        changed = {k for k, x in weights.items() if k not in before or before[k][0]() is not x}
        if any(k in before and before[k][1] < now for k in changed):
            self._patience *= 4
        seen = {k: before[k] for k in weights.keys() - changed}
        for k in changed:
            seen[k] = weakref.ref(weights[k]), now + self._patience * bool(now or k in trained)
        self._calls, self._seen = now + 1, seen
        return {k: x for k, x in weights.items() if seen[k][1] <= now}
