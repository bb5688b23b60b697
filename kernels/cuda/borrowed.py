"""Keeps another library's arrays alive while work that we queued may still read them.

DLPack orders the producer's work before ours, but not ours before the producer's next use of the
memory. A temporary would go back to its allocator as soon as `run_op` returned.
"""

import weakref
from collections import deque
from typing import Any

from placeops.registry import Array

_in_flight: deque[tuple[Any, Any]] = deque()


def borrow(cupy: Any, foreign: Any, index: int) -> Array:
    release_finished()
    with cupy.cuda.Device(index):
        array, stream = cupy.from_dlpack(foreign), cupy.cuda.get_current_stream()

    def hold() -> None:
        with cupy.cuda.Device(index):
            _in_flight.append((stream.record(), foreign))

    weakref.finalize(array, hold).atexit = False
    return array


def release_finished() -> None:
    for _ in range(len(_in_flight)):
        try:
            event, foreign = _in_flight.popleft()
        except IndexError:  # another thread got there first
            return
        if not event.done:
            _in_flight.append((event, foreign))
