"""A pooled allocator with a capacity.

A freed block can be handed out at once, even if work that uses it is still queued, because the one
stream runs in order.
"""

import threading
from collections import defaultdict, deque
from typing import NamedTuple

from placeops.registry import OutOfMemoryError

from .engine import Buffer, Engine

_SMALLEST_BLOCK = 256


class MemoryInfo(NamedTuple):
    """In bytes. `cached` is free, and goes back to the engine when the capacity requires."""

    in_use: int
    cached: int
    capacity: int


class Block:
    __slots__ = ("_freed", "buffer", "size")

    def __init__(self, buffer: Buffer, size: int, freed: deque[tuple[int, Buffer]]) -> None:
        self.buffer, self.size, self._freed = buffer, size, freed

    def __del__(self) -> None:
        self._freed.append((self.size, self.buffer))  # no lock: this can run inside `allocate`


def _size_class(size: int) -> int:
    """Rounded up by at most an eighth, so that nearby sizes share blocks."""
    step = max(_SMALLEST_BLOCK, 1 << max(size.bit_length() - 4, 0))
    return max(step, -(-size // step) * step)


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.2f} MiB"


class Pool:
    def __init__(self, engine: Engine, capacity: int) -> None:
        self.engine, self.capacity = engine, capacity
        self.lock = threading.Lock()
        self._in_use = self._cached = 0
        self._free: defaultdict[int, list[Buffer]] = defaultdict(list)
        self._freed: deque[tuple[int, Buffer]] = deque()

    def _collect(self) -> None:
        while self._freed:
            size, buffer = self._freed.popleft()
            self._free[size].append(buffer)
            self._in_use, self._cached = self._in_use - size, self._cached + size

    def _release_cached(self) -> None:
        self.engine.finish()
        self._free.clear()
        self._cached = 0

    def allocate(self, wanted: int) -> Block:
        size = _size_class(wanted)
        with self.lock:
            self._collect()
            if self._free.get(size):
                buffer = self._free[size].pop()
                self._cached -= size
            else:
                buffer = self._from_engine(size)
            self._in_use += size
        return Block(buffer, size, self._freed)

    def _from_engine(self, size: int) -> Buffer:
        state = f"cannot allocate {_mebibytes(size)} with {_mebibytes(self._in_use)} in use"
        if self._in_use + size > self.capacity:
            raise OutOfMemoryError(
                f"The NPU {state}, of {_mebibytes(self.capacity)}. "
                "Drop some tensors, or raise it with placeops.npu.configure(capacity=...)."
            )
        if self._in_use + self._cached + size > self.capacity:
            self._release_cached()
        try:
            return self.engine.allocate(size)
        except MemoryError as error:
            self._release_cached()
            raise OutOfMemoryError(f"The NPU's engine {state}: {error}") from error

    def info(self) -> MemoryInfo:
        with self.lock:
            self._collect()
            return MemoryInfo(self._in_use, self._cached, self.capacity)
