"""The memory of one checked call: inputs as views between guard bands, and poisoned allocations."""

import contextlib
import math
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placeops.registry import Array, Backend, DType, Place, Shape, as_dtype, get_backend, list_kernels
from placeops.registry.backends import open_place, parse_place

from . import numpy_allocator
from .numpy_allocator import GUARD_BYTES, SENTINEL

NAN, LARGE = 0xFF, 0x7B
"""Bytes that give such a value in every float dtype. A maximum may drop a NaN, but not the other."""
CONTIGUOUS, MISALIGNED = "contiguous", "misaligned"
STRIDED = ("stepped", "transposed", "padded")
"""Every second element; column-major; and rows with a gap between them."""

_MOST_HELD_BYTES = 2**28


def _strides(shape: Shape, itemsize: int, layout: str) -> Shape:
    if layout == "transposed":
        return _strides(shape[::-1], itemsize, CONTIGUOUS)[::-1]
    step = itemsize * (2 if layout == "stepped" else 1)
    sizes = (*shape[:-1], shape[-1] + 3) if shape and layout == "padded" else shape
    return tuple(step * math.prod(sizes[axis + 1 :]) for axis in range(len(shape)))


class _Guarded(NamedTuple):
    base: Array
    start: int
    end: int
    """Of the view in the base, in bytes."""
    band: int
    name: str | None


class Damage(NamedTuple):
    """A write to a guard band, of the input `name` or else of an allocation."""

    name: str | None
    nbytes: int
    is_past_the_end: bool


class DebugMemory:
    """A DebugAllocator whose new memory holds the byte `poison`, with `padding` around inputs."""

    def __init__(self, place: Place, poison: int = NAN, padding: int = NAN) -> None:
        self._backend, self._index = get_backend(place.device), place.index
        self._poison, self._padding = poison, padding
        self._inputs: list[_Guarded] = []
        self._allocations: deque[_Guarded] = deque()
        self._held_bytes = 0
        self._damage: list[Damage] = []

    def input(self, name: str, values: NDArray[Any], layout: str = CONTIGUOUS) -> Array | None:
        """The values on the device, or None if it has no view with this layout."""
        view, guarded = self._embed(values, layout, self._padding, name)
        self._inputs += [] if view is None else [guarded]
        return view

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        element = np.full(np.dtype(dtype).itemsize, self._poison, np.uint8).view(dtype)
        values = np.broadcast_to(element.reshape(()), shape)
        view, guarded = self._embed(values, CONTIGUOUS, SENTINEL, None)
        if view is None:
            return self._backend.from_numpy(values.copy(), self._index)
        self._allocations.append(guarded)
        self._held_bytes += values.nbytes
        # Nothing says when scratch is done with, so the oldest is checked early if memory is short.
        while self._held_bytes > _MOST_HELD_BYTES and len(self._allocations) > 1:
            self._check_bands(oldest := self._allocations.popleft())
            self._held_bytes -= oldest.end - oldest.start
        return view

    def in_numpy(self) -> AbstractContextManager[None] | None:
        if numpy_allocator.problem():
            return None
        return numpy_allocator.debug_handler(
            self._poison, lambda *found: self._damage.append(Damage(None, *found))
        )

    def damage(self) -> Damage | None:
        """Ask once the call has ended."""
        for guarded in (*self._inputs, *self._allocations):
            self._check_bands(guarded)
        return next(iter(self._damage), None)

    def _embed(
        self, values: NDArray[Any], layout: str, band: int, name: str | None
    ) -> tuple[Array | None, _Guarded]:
        shape, itemsize = values.shape, values.itemsize
        strides = _strides(shape, itemsize, layout)
        start = GUARD_BYTES + (itemsize if layout == MISALIGNED else 0)
        last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        end = start + (last + itemsize if values.size else 0)
        host = np.empty(end + GUARD_BYTES, np.uint8)
        host[: end if layout in STRIDED else start] = host[end:] = band
        np.ndarray(shape, values.dtype, host, start, strides)[...] = values
        base = self._backend.from_numpy(host.view(values.dtype), self._index)
        view = self._backend.strided_view(base, shape, start, strides)
        return view, _Guarded(base, start, end, band, name)

    def _check_bands(self, guarded: _Guarded) -> None:
        base, start, end, band, name = guarded
        host = self._backend.to_numpy(base).view(np.uint8)
        for is_past_the_end, found in ((True, host[end:]), (False, host[:start])):
            if found.tobytes() != bytes([band]) * found.size:
                self._damage.append(Damage(name, end - start, is_past_the_end))


def has_hook(place: Place, name: str) -> bool:
    """Whether the back end overrides this method. One that does not is asked for nothing new."""
    return getattr(type(get_backend(place.device)), name) is not getattr(Backend, name)


def unavailable_checks(place: str | Place) -> list[str]:
    """A line for each check that this place cannot get, with the hook that would give it."""
    target = parse_place(place)
    open_place(target)
    backend, device, memory = get_backend(target.device), target.device, DebugMemory(target)

    def lacks_view(layout: str) -> str | None:
        if not has_hook(target, "strided_view"):
            return f"{device} does not define Backend.strided_view"
        dtype = next((each.dtype for each in list_kernels(device=device)), "float32")
        with contextlib.suppress(Exception):  # the cases then fail, and say why
            if memory.input("x", np.zeros((2, 2), as_dtype(dtype)), layout) is None:
                return f"Backend.strided_view says that {device} has no {layout} views"
        return None

    lacks_allocator = None
    if not has_hook(target, "using_allocator"):
        lacks_allocator = f"{device} does not define Backend.using_allocator"
    elif backend.using_allocator(memory) is None:
        why = numpy_allocator.problem()
        lacks_allocator = "Backend.using_allocator gives None" + (f" ({why})" if why else "")
    lacks_bands = lacks_view(CONTIGUOUS)
    reasons = {
        "poison (reads of uninitialised memory)": lacks_allocator,
        "guard (access out of bounds)": lacks_bands,
        "guard (writes outside an output)": None if lacks_bands else lacks_allocator,
        "misaligned (inputs off a 16-byte boundary)": lacks_view(MISALIGNED),
        "strides (inputs that are not contiguous)": lacks_view(STRIDED[0]),
        "threads (two calls at once)": (
            None if backend.allows_threads else f"{device} does not set Backend.allows_threads"
        ),
    }
    return [f"{check}: {reason}" for check, reason in reasons.items() if reason]
