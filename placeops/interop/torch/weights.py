"""Tells whether a parameter has changed, so that what was packed or uploaded for it can be kept.

It hashes the memory. torch's version counter misses a write through `.data` or a NumPy view, and
the step of a fused optimizer.
"""

import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils.weak import WeakIdKeyDictionary

from placeops.program.constants import Copy, resident
from placeops.program.storage import borrowed
from placeops.registry import Array, Place
from placeops.registry.internal import plan_cache, stores

_CHUNK_BYTES = 2**22


@dataclass(eq=False)
class Weight:
    """One version of a tensor's values. It lives until the tensor is freed or changes."""

    array: NDArray[Any]
    """The tensor's own memory, which counts as a constant for as long as it has this digest."""
    digest: bytes
    requires_grad: bool = False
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


def _is_state(tensor: torch.Tensor) -> bool:
    """Whether it is a module's parameter or buffer, which dynamo marks."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def _digests(arrays: Sequence[NDArray[Any]]) -> list[bytes]:
    """On as many threads as torch has, since one cannot read at the memory's rate."""
    import xxhash  # only here: CUDA tensors are never hashed

    memories = [x.reshape(-1).view("u1").data for x in arrays]
    starts = [range(0, len(x), _CHUNK_BYTES) for x in memories]
    chunks = [x[k : k + _CHUNK_BYTES] for x, own in zip(memories, starts, strict=True) for k in own]
    found, left = [b""] * len(chunks), iter(list(enumerate(chunks)))

    def work() -> None:
        for k, chunk in left:
            found[k] = xxhash.xxh3_128_digest(chunk)

    threads = min(torch.get_num_threads(), sum(map(len, memories)) // _CHUNK_BYTES)
    with ThreadPoolExecutor() as pool:
        helpers = [pool.submit(work) for _ in range(threads - 1)]
        work()
    for each in helpers:
        each.result()
    parts = iter(found)
    return [b"".join([next(parts) for _ in own]) for own in starts]


def weights_among(
    given: Mapping[int, tuple[torch.Tensor, NDArray[Any]]], constants: Collection[int]
) -> dict[int, Weight]:
    """The present version of each tensor that lasts: a module's, or one of a graph's `constants`.

    Each comes with a view of its memory, which must not keep the tensor itself alive.
    """
    owners = {k for k, (x, _) in given.items() if k in constants or _is_state(x)}
    keys = {
        k: (x.data_ptr(), array.shape, array.dtype)
        for k, (x, array) in given.items()
        if array.flags.c_contiguous and array.flags.aligned
    }
    chosen, weights = [k for k, key in keys.items() if k in owners or key in _by_memory], {}
    digests = _digests([given[k][1] for k in chosen]) if chosen else []
    for k, digest in zip(chosen, digests, strict=True):
        (tensor, array), weight = given[k], _by_memory.get(keys[k])
        if weight is None or weight.digest != digest:
            if k not in owners:
                continue
            weight = _by_memory[keys[k]] = Weight(borrowed(array), digest)
        if k in owners:
            _owned[tensor], weight.requires_grad = weight, tensor.requires_grad
        weights[k] = weight
    return weights


class Freezer:
    """Chooses which of a region's weights are constants, which the passes may fold and pack.

    One that changes becomes an input, until it has been steady for a while. That takes longer
    each time, since every new choice costs a trace.
    """

    def __init__(self, is_training: bool) -> None:
        self._is_training, self._calls, self._patience = is_training, 0, 4
        self._seen: dict[int, tuple[weakref.ref[Weight], int]] = {}
        """Each input's latest version, and the call from which it may be a constant."""

    def choose(self, weights: dict[int, Weight]) -> dict[int, Weight]:
        now, before = self._calls, self._seen
        changed = {k for k, x in weights.items() if k not in before or before[k][0]() is not x}
        # A step may leave some parameters as they were, and the next step may not.
        learned = {k for k, x in weights.items() if x.requires_grad}
        changed |= learned if self._is_training and changed & learned else set()
        if any(k in before and before[k][1] < now for k in changed):
            self._patience *= 4
        seen = {k: before[k] for k in weights.keys() - changed}
        for k in changed:
            is_suspect = now > 0 or (self._is_training and k in learned)
            seen[k] = weakref.ref(weights[k]), now + self._patience * is_suspect
        self._calls, self._seen = now + 1, seen
        return {k: x for k, x in weights.items() if seen[k][1] <= now}
