"""Ties memory to the life of a CUDA graph.

A graph holds bare addresses. CuPy's pool knows nothing of that, so it would hand out again what
is freed during or after a capture, and each replay would overwrite the new owner's values.
"""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_int, c_void_p
from dataclasses import dataclass
from typing import Any

import cupy as cp
from cupy.cuda import runtime

from . import libcuda

# CUDA reports a graph's end on a thread of its own, which must not wait for the GIL. So all that
# it does is to release one of CPython's C-level locks.
_new_lock = PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = PYFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_free_lock = PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class StreamCapture:
    """Keeps one graph's memory alive."""

    def __init__(self) -> None:
        self.kept: list[Any] = []
        self._addresses: set[int] = set()
        self._inputs: dict[int, Any] = {}
        # A stream fixes the order of its calls, so they can reuse each other's memory. A nested
        # cupy.cuda.MemoryPool would leak the blocks that are free in it when it is dropped.
        self.free_blocks: defaultdict[tuple[int, int], list[Any]] = defaultdict(list)

    def allocate(self, usual: Callable[[int], Any], size: int) -> Any:
        """Memory for the work in the graph. A new block comes from the `usual` allocator."""
        key = cp.cuda.get_current_stream().ptr, size
        try:
            block = self.free_blocks[key].pop()
        except IndexError:
            with libcuda.relaxed_capture_mode():  # a strict capture refuses cudaMalloc
                block = usual(size)
            self.kept.append(block)
            self._addresses.add(block.ptr)
        owner = _BlockHandle(block, weakref.ref(self), key)
        memory = cp.cuda.UnownedMemory(block.ptr, size, owner, block.device_id)
        return cp.cuda.MemoryPointer(memory, 0)

    def keep_input(self, memory: Any) -> None:
        """Keeps an input alive, unless it is our own block, which could not then be reused."""
        if memory.ptr not in self._addresses:
            self._inputs[id(memory)] = memory


@dataclass
class _BlockHandle:
    """Holds an array's block, and then frees it for reuse. It may outlast the graph."""

    block: Any
    capture: weakref.ref[StreamCapture]
    key: tuple[int, int]

    def __del__(self) -> None:
        if capture := self.capture():
            capture.free_blocks[self.key].append(self.block)


_captures: dict[int, StreamCapture] = {}
_locks: dict[int, int] = {}
"""A lock for each capture id, which is held until that capture's graph is destroyed."""


def capture_on(stream: int) -> StreamCapture | None:
    """Returns the capture that a stream of the current device is in, or None."""
    if stream <= runtime.streamLegacy:  # which CUDA cannot capture
        return None
    status, number, graph = libcuda.capture_info(stream)
    if status == runtime.streamCaptureStatusNone:
        return None
    if status == runtime.streamCaptureStatusInvalidated:  # nothing of it will ever run
        return StreamCapture()
    if number not in _captures:
        release_destroyed_graphs()
        new = StreamCapture()
        if _captures.setdefault(number, new) is new:  # threads may share a capture
            lock = _new_lock()
            _acquire(lock, 0)
            libcuda.call_when_destroyed(graph, _release, lock)
            _locks[number] = lock
    return _captures[number]


def release_destroyed_graphs() -> None:
    for number in list(_locks):
        if lock := _locks.pop(number, None):  # so that no other thread looks at it meanwhile
            if _acquire(lock, 0):
                _release(lock)
                _free_lock(lock)
                del _captures[number]
            else:
                _locks[number] = lock
