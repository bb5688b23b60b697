"""The memory of one checked call: inputs as views between guard bands, and poisoned allocations."""

import contextlib
import contextvars
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from placeops.registry import (
    Array,
    Backend,
    DType,
    Place,
    Shape,
    as_dtype,
    get_backend,
    is_integral,
    listed,
)
from placeops.registry.internal import open_place, parse_place

from . import numpy_allocator
from .numpy_allocator import GUARD_BYTES, SENTINEL
from .strides import CONTIGUOUS, MISALIGNED, STRIDED, strides_for

T = TypeVar("T")

NAN, LARGE = 0xFF, 0x7B
"""Fill bytes that read as NaN or a huge value in any float dtype. fmax would drop a NaN."""

_MAX_HELD_BYTES = 2**28


def same_bits(a: NDArray[Any] | None, b: NDArray[Any] | None) -> bool:
    if a is None or b is None:
        return a is b
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    word = f"u{math.gcd(a.itemsize, 8)}"
    return bool((a.ravel().view(word) == b.ravel().view(word)).all())


class _Guarded(NamedTuple):
    """A view of `base` from `start` to `end`, in bytes. The rest holds the byte `band`."""

    base: Array
    start: int
    end: int
    strides: Shape
    band: int


class Damage(NamedTuple):
    """A write to a guard band, of the input `name` or else of an allocation."""

    name: str | None
    nbytes: int
    is_past_the_end: bool

    def describe(self, outputs: Mapping[str, NDArray[Any] | None]) -> str:
        alike = [name for name, x in outputs.items() if x is not None and x.nbytes == self.nbytes]
        array = f"an allocation of {self.nbytes:,} bytes" + (
            f", the size of {listed(alike)}" if alike else ""
        )
        side = "past the end" if self.is_past_the_end else "before the start"
        return f"the kernel wrote {side} of " + (f"its input {self.name}" if self.name else array)


class DebugMemory:
    """A DebugAllocator whose new memory holds the byte `poison`, with `padding` around inputs."""

    def __init__(self, backend: Backend, index: int, poison: int = NAN, padding: int = NAN) -> None:
        self._backend, self._index = backend, index
        self._poison, self._padding = poison, padding
        self._inputs: dict[str, _Guarded] = {}
        self._allocations: deque[_Guarded] = deque()
        self._held_bytes = 0
        self._damage: list[Damage] = []

    def view(self, name: str, values: NDArray[Any], layout: str, order: Shape = ()) -> Array | None:
        """An input between bands, or None if the device has no view with this layout."""
        if not has_hook(self._backend, "strided_view"):
            return None
        # A kernel that ignores strides reads the gaps, and 0 is an index that does no harm.
        band = 0 if layout in STRIDED and is_integral(values.dtype) else self._padding
        view, guarded = self._embed(values, layout, band, order)
        self._inputs |= {} if view is None else {name: guarded}
        return view

    def upload(self, name: str, values: NDArray[Any], layout: str, order: Shape = ()) -> Array:
        """An input on the device: a view between bands if there is one, and else a plain copy."""
        view = self.view(name, values, layout, order) if values.size else None
        return self._backend.from_numpy(np.copy(values), self._index) if view is None else view

    def poisoned(self, shape: Sequence[int], dtype: DType) -> NDArray[Any]:
        """What new memory holds."""
        element = np.full(np.dtype(dtype).itemsize, self._poison, np.uint8).view(dtype)
        return np.broadcast_to(element.reshape(()), shape)

    def download(self, name: str, given: Array, to_host: Callable[[Array], Array]) -> Array:
        """What an input holds after the call. Its bands are checked on the way."""
        if (guarded := self._inputs.get(name)) is None:
            return to_host(given)
        host = self._check_bands(guarded, name)
        return np.ndarray(given.shape, as_dtype(given.dtype), host, guarded.start, guarded.strides)

    def run(self, call: Callable[[], T]) -> T:
        """`call()`, with this as the device's allocator if it takes one."""

        def allocating() -> T:
            with self._backend.using_allocator(self) or contextlib.nullcontext():
                return call()

        # In a context of its own, so that no Ctrl-C can leave the allocator installed.
        return contextvars.copy_context().run(allocating)

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        values = self.poisoned(shape, dtype)
        view, guarded = self._embed(values, CONTIGUOUS, SENTINEL)
        if view is None:
            return self._backend.from_numpy(values.copy(), self._index)
        self._allocations.append(guarded)
        self._held_bytes += values.nbytes
        # Nothing says when scratch is done with, so the oldest is checked early if memory is short.
        while self._held_bytes > _MAX_HELD_BYTES and len(self._allocations) > 1:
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
        """The first write to a guard band.

        Call it after the call, once its inputs are downloaded.
        """
        for guarded in self._allocations:
            self._check_bands(guarded)
        return next(iter(self._damage), None)

    def _embed(
        self, values: NDArray[Any], layout: str, band: int, order: Shape = ()
    ) -> tuple[Array | None, _Guarded]:
        shape, itemsize = values.shape, values.itemsize
        strides, _ = strides_for(layout, shape, itemsize, order)
        start = GUARD_BYTES + (itemsize if layout == MISALIGNED else 0)
        last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        end = start + (last + itemsize if values.size else 0)
        host = np.empty(end + GUARD_BYTES, np.uint8)
        host[: end if layout in STRIDED else start] = host[end:] = band
        np.ndarray(shape, values.dtype, host, start, strides)[...] = values
        base = self._backend.from_numpy(host.view(values.dtype), self._index)
        view = self._backend.strided_view(base, shape, start, strides)
        return view, _Guarded(base, start, end, strides, band)

    def _check_bands(self, guarded: _Guarded, name: str | None = None) -> NDArray[Any]:
        base, start, end, _, band = guarded
        host = self._backend.to_numpy(base).view(np.uint8)
        for is_past_the_end, found in ((True, host[end:]), (False, host[:start])):
            if found.tobytes() != bytes([band]) * found.size:
                self._damage.append(Damage(name, end - start, is_past_the_end))
        return host


def has_hook(backend: Backend, name: str) -> bool:
    """Whether the back end overrides this method. One that does not is asked for nothing new."""
    method = getattr(backend, name)
    return getattr(method, "__func__", method) is not getattr(Backend, name)


def has_view(place: Place, layout: str, dtype: DType) -> bool:
    memory = DebugMemory(get_backend(place.device), place.index)
    return memory.view("x", np.zeros((2, 2), dtype), layout) is not None


def unavailable_checks(place: str | Place) -> list[str]:
    """A line for each check that this place cannot get, with the hook that would give it."""
    target = parse_place(place)
    open_place(target)
    backend, device = get_backend(target.device), target.device

    def lacks_view(layout: str) -> str | None:
        if not has_hook(backend, "strided_view"):
            return f"{device} does not define Backend.strided_view"
        with contextlib.suppress(Exception):  # no float32: each case then asks in its own dtype
            if not has_view(target, layout, as_dtype("float32")):
                return f"Backend.strided_view says that {device} has no such views"
        return None

    lacks_allocator = None
    if not has_hook(backend, "using_allocator"):
        lacks_allocator = f"{device} does not define Backend.using_allocator"
    elif backend.using_allocator(DebugMemory(backend, target.index)) is None:
        why = numpy_allocator.problem()
        lacks_allocator = "Backend.using_allocator gives None" + (f" ({why})" if why else "")
    lacks_bands = lacks_view(CONTIGUOUS)
    reasons = {
        "poison (reads of uninitialized memory)": lacks_allocator,
        "guard (access out of bounds)": lacks_bands,
        "guard (writes outside an output)": None if lacks_bands else lacks_allocator,
        "misaligned (inputs off a 16-byte boundary)": lacks_view(MISALIGNED),
        "strides (inputs that are not contiguous)": lacks_view(STRIDED[0]),
        "threads (two calls at once)": (
            None if backend.allows_threads else f"{device} does not set Backend.allows_threads"
        ),
    }
    return [f"{check}: {reason}" for check, reason in reasons.items() if reason]
