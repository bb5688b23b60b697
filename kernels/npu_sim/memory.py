"""A pooled allocator with a capacity.

A freed block can be handed out at once, even if work that uses it is still queued, because the one
stream runs in order.
"""

import contextlib
import threading
import weakref
from collections import deque
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from placeops.kernels.common import ceil_div
from placeops.registry import DebugAllocator, OutOfMemoryError, ScopedValue, as_dtype

from .engine import Buffer, Engine

_SMALLEST_BLOCK = 256
_ALWAYS_CACHED = 32 * 2**20
"""Before the pool grows, it cuts its free blocks to this, or to the bytes in use if more."""
_debug_allocator = ScopedValue[DebugAllocator]()


class MemoryInfo(NamedTuple):
    """In bytes. `cached` is free, and goes back to the engine before the pool grows far."""

    in_use: int
    cached: int
    capacity: int


class Block:
    __slots__ = ("__weakref__", "buffer", "parent", "size")

    def __init__(self, buffer: Buffer, size: int, parent: "Block | None" = None) -> None:
        """A sub-buffer's block holds on to its `parent`, so that the pool does not reuse that."""
        self.buffer, self.size, self.parent = buffer, size, parent


def using_allocator(allocator: DebugAllocator | None) -> AbstractContextManager[Any]:
    return _debug_allocator.bind(allocator)


def _size_class(size: int) -> int:
    """Rounds a size up by at most an eighth, so that nearby sizes share blocks."""
    step = max(_SMALLEST_BLOCK, 1 << max(size.bit_length() - 4, 0))
    return max(step, ceil_div(size, step) * step)


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.2f} MiB"


class Pool:
    def __init__(self, engine: Engine, capacity: int) -> None:
        self.engine, self.capacity = engine, capacity
        self.lock = threading.RLock()
        """A signal handler may enter at any call, so nothing relies on an earlier check."""
        self._in_use = self._cached = 0
        self._free: dict[int, list[Buffer]] = {}
        """By size, with the size that was freed longest ago first."""
        self._lent: dict[weakref.ref[Block], tuple[int, Buffer]] = {}
        self._freed: deque[weakref.ref[Block]] = deque()

    def _collect(self) -> None:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._freed)):
                size, buffer = self._lent.pop(self._freed.popleft())
                others = self._free.pop(size, [])
                self._free.setdefault(size, []).extend([*others, buffer])
                self._in_use, self._cached = self._in_use - size, self._cached + size

    def _release_cached(self, keep: int = 0) -> None:
        if self._cached > keep:
            self.engine.finish()
        for size in list(self._free):
            if self._cached > keep:
                released = size * len(self._free.pop(size, ()))
                self._cached -= released

    def allocate(self, wanted: int) -> Block:
        if allocator := _debug_allocator.get():
            with using_allocator(None):  # it takes its own memory from here
                guarded: Block = allocator.empty((wanted,), as_dtype("bool")).block
            return guarded
        size = _size_class(wanted)
        with self.lock:
            self._collect()
            try:
                buffer = self._free[size].pop()
                self._cached -= size
            except LookupError:
                buffer = None
            if buffer is None:
                buffer = self._from_engine(size)
            block = Block(buffer, size)
            # Not __del__: Python drops a KeyboardInterrupt that arrives inside one.
            self._lent[weakref.ref(block, self._freed.append)] = size, buffer
            self._in_use += size
        return block

    def _from_engine(self, size: int) -> Buffer:
        state = f"cannot allocate {_mebibytes(size)} with {_mebibytes(self._in_use)} in use"
        if self._in_use + size > self.capacity:
            raise OutOfMemoryError(
                f"The NPU {state}, of {_mebibytes(self.capacity)}. "
                "Drop some tensors, or raise it with placeops.npu.configure(capacity=...)."
            )
        room = self.capacity - self._in_use - size
        self._release_cached(keep=min(room, max(_ALWAYS_CACHED, self._in_use)))
        try:
            return self.engine.allocate(size)
        except MemoryError as error:
            had_cached = self._cached > 0
            self._release_cached()
            if had_cached:
                return self._from_engine(size)
            raise OutOfMemoryError(f"The NPU's engine {state}: {error}") from error

    def info(self) -> MemoryInfo:
        with self.lock:
            self._collect()
            return MemoryInfo(self._in_use, self._cached, self.capacity)
