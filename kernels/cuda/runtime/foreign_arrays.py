"""Takes in another library's CUDA arrays, and keeps them alive while our work may read them.

Both protocols order the producer's work before ours, but not ours before the producer's next use of
the memory. A temporary would go back to its allocator as soon as `run_op` returned.
"""

import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import cupy as cp
from cupy.cuda import get_current_stream, runtime

from placeops.kernels.common import materialized
from placeops.registry import Array

from . import libcuda
from .availability import is_forked_child
from .device import on_device, stream_key
from .stream_capture import StreamCapture, capture_on, release_destroyed_graphs


@dataclass
class ForeignArray:
    """Another library's array that we use in place, and the streams that may still read it."""

    owner: Any
    device: int
    stream: Any
    """The stream that was current when the array came in."""
    events: dict[Hashable, Any] = field(default_factory=dict)
    """An event after the latest use on each other stream, since that stream may be gone later."""


foreign_arrays: dict[int, ForeignArray] = {}
"""The foreign arrays that are alive, by the id of the memory that each shares with its views."""
_in_flight: deque[tuple[Any, Any]] = deque()


def from_dlpack(foreign: Any, index: int) -> Array:
    with on_device(index):
        foreign = materialized(foreign)
        # Given the producer itself, CuPy would call cudaSetDevice; see transfer.py.
        stream = get_current_stream().ptr or runtime.streamLegacy
        try:
            capsule = foreign.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1.0, which cannot export read-only memory
            capsule = foreign.__dlpack__(stream=stream)
        return _tracked(cp.from_dlpack(capsule), foreign, index)


def from_cuda_array_interface(foreign: Any) -> Array:
    interface = foreign.__cuda_array_interface__
    address, producer = interface["data"][0], interface.get("stream")
    index = libcuda.device_of_address(address) if address else runtime.getDevice()
    if index is None:
        raise BufferError("its __cuda_array_interface__ does not point to a GPU's memory.")
    with on_device(index):
        # CuPy would make the host wait for the producer's stream. Only our stream needs to.
        unordered = {**interface, "stream": None}
        array = cp.asarray(SimpleNamespace(__cuda_array_interface__=unordered, owner=foreign))
        stream = get_current_stream()
        is_ordered = producer in (None, stream.ptr or runtime.streamLegacy)
        # A capture cannot wait for work outside it. Whoever launches the graph orders the two.
        if not is_ordered and (capture_on(producer) or not capture_on(stream.ptr)):
            event = cp.cuda.Event(disable_timing=True)
            runtime.eventRecord(event.ptr, producer)
            stream.wait_event(event)
        return _tracked(array, foreign, index)


def _tracked(array: Array, foreign: Any, index: int) -> Array:
    _require_aligned(array)
    stream = get_current_stream()
    if capture := capture_on(stream.ptr):
        capture.kept.append(foreign)
    release_finished()
    foreign_arrays[id(array.data.mem)] = ForeignArray(foreign, index, stream)
    weakref.finalize(array, _on_collected, array.data.mem).atexit = False
    return array


def _require_aligned(array: Array) -> None:
    """Refuses a misaligned array, since a CUDA context never recovers from a misaligned load."""
    size = array.dtype.itemsize
    strides = [step for step, length in zip(array.strides, array.shape, strict=True) if length > 1]
    if array.size and any(each % size for each in (array.data.ptr, *strides)):
        raise BufferError(
            f"its address {array.data.ptr:#x} and strides {array.strides} must be multiples of "
            f"{size}, the size of a {array.dtype}. Pass an aligned copy."
        )


def record_use(memories: Sequence[Any], stream: int, capture: StreamCapture | None) -> None:
    """Note that work which reads these memories was just queued on the current stream."""
    event = None
    for memory in memories:
        if (entry := foreign_arrays.get(id(memory))) is None:
            continue
        if capture:
            capture.kept.append(entry.owner)
        # Another thread may drop the array, and it cannot reach this thread's default stream.
        elif stream != entry.stream.ptr or stream == runtime.streamPerThread:
            event = event or get_current_stream().record(cp.cuda.Event(disable_timing=True))
            entry.events[stream_key(stream)] = event


def _on_collected(memory: Any) -> None:
    entry = foreign_arrays.pop(id(memory))
    if is_forked_child():
        return
    foreign, stream = entry.owner, entry.stream
    _in_flight.extend([(event, foreign) for event in entry.events.values()])
    with on_device(entry.device):
        # An event that is recorded in a capture can never be queried.
        if capture := capture_on(get_current_stream().ptr) or capture_on(stream.ptr):
            capture.kept.append(foreign)
        else:
            _in_flight.append((stream.record(), foreign))


def release_finished() -> None:
    """Let go of what no queued work and no graph can read any more. A GPU must be current."""
    if capture_on(get_current_stream().ptr):  # where CUDA may refuse to query any event
        return
    release_destroyed_graphs()
    for _ in range(len(_in_flight)):
        try:
            event, foreign = _in_flight.popleft()
        except IndexError:  # another thread got there first
            return
        if not event.done:
            _in_flight.append((event, foreign))
