"""The memory of a function's intermediate values: one block for each stream that calls it.

A segment's values are dead once it has run, and a stream runs in order. So all segments of all the
function's signatures can start at offset 0 of the same block.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from placeops.registry import as_dtype

from ..runtime.device import stream_key
from ..runtime.memory import eager_allocator, lasting_memory

ALIGNMENT = 256
"""cudaMalloc's alignment. cuBLAS picks its kernel by alignment, so less could change a result."""
MAX_ARENAS = 8
"""A function keeps an arena for this many streams, and drops the least recently used."""


class Arena:
    def __init__(self, size: int, device: int) -> None:
        with lasting_memory(device):
            self.memory = eager_allocator((size,), as_dtype("uint8"))
        self.graphs = weakref.WeakKeyDictionary[Any, OrderedDict[tuple[int, ...], Any]]()
        """Each segment's graphs, by the addresses of its arrays. It is None for those seen once."""


class Arenas:
    """One function's arenas on one GPU."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.by_stream: OrderedDict[Hashable, Arena] = OrderedDict()
        self.lock = threading.RLock()
        """Threads on one stream share an arena, so their launches must not interleave."""
        self.is_launching = False
        """A signal handler finds this set if it interrupts the thread that holds the lock."""

    def on(self, stream: int, size: int) -> Arena:
        """The stream's arena, with at least this many bytes."""
        arena = self.by_stream.get(key := stream_key(stream))
        if arena is not None and arena.memory.size < size:
            # Growing waits for the GPU and loses the graphs, so slowly rising sizes must not do
            # that each time. The old block goes first, since both may not fit.
            size = max(size, arena.memory.size * 9 // 8)
            arena = None
            del self.by_stream[key]
        arena = arena or Arena(size, self.device)
        put(self.by_stream, key, arena, MAX_ARENAS)
        return arena


def put(cache: OrderedDict[Any, Any], key: Hashable, entry: Any, capacity: int) -> None:
    """Put an entry last, and drop the least recently used if there is no room."""
    cache[key] = entry
    cache.move_to_end(key)
    if len(cache) > capacity:
        cache.popitem(last=False)
