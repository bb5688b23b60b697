"""Takes in another library's CUDA arrays, and keeps them alive while our work may read them.

A temporary would otherwise go back to its allocator as soon as `run_op` returned, and that
allocator knows nothing of our stream.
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
from placeops.kernels.dlpack import relabel_as_bits
from placeops.registry import FLOAT8_DTYPES, Array

from . import libcuda
from .availability import is_forked_child
from .device import on_device, stream_key
from .producers import Producer, hold_back, producer_of, wait_for
from .stream_capture import StreamCapture, capture_on, release_destroyed_graphs


@dataclass
class ForeignArray:
    """Another library's array that we use in place, and the streams that may still read it."""

    owner: Any
    producer: Producer
    device: int
    stream: Any
    """The stream that was current when the array came in."""
    events: dict[Hashable, Any] = field(default_factory=dict)
    """An event after the latest use on each other stream, since that stream may be gone later."""


foreign_arrays: dict[int, ForeignArray] = {}
"""The foreign arrays that are alive, by the id of the memory that each shares with its views."""
_in_flight: deque[tuple[Any, Any]] = deque()
_UNORDERED = -1
"""As DLPack's `stream`, it tells the producer to order nothing."""


def from_dlpack(foreign: Any, index: int) -> Array:
    with on_device(index):
        foreign = materialized(foreign)
        producer = producer_of(foreign, index)
        # Given the producer itself, CuPy would call cudaSetDevice; see transfer.py.
        stream = get_current_stream().ptr or runtime.streamLegacy
        if producer.current():
            stream = _UNORDERED  # we order the two, which torch could not do in a capture
        try:
            capsule = foreign.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1.0, which cannot export read-only memory
            capsule = foreign.__dlpack__(stream=stream)
        float8 = relabel_as_bits(capsule, FLOAT8_DTYPES)
        array = _tracked(cp.from_dlpack(capsule), foreign, producer, index)
        return array if float8 is None else array.view(float8)


def from_cuda_array_interface(foreign: Any) -> Array:
    interface = foreign.__cuda_array_interface__
    address = interface["data"][0]
    index = libcuda.device_of_address(address) if address else runtime.getDevice()
    if index is None:
        raise BufferError("its __cuda_array_interface__ does not point to a GPU's memory.")
    with on_device(index):
        # CuPy would make the host wait for the producer's stream. Only our stream needs to.
        unordered = {**interface, "stream": None}
        array = cp.asarray(SimpleNamespace(__cuda_array_interface__=unordered, owner=foreign))
        return _tracked(array, foreign, producer_of(foreign, index), index)


def _tracked(array: Array, foreign: Any, producer: Producer, index: int) -> Array:
    _require_aligned(array)
    stream = get_current_stream()
    wait_for([producer], stream.ptr)
    if capture := capture_on(stream.ptr):
        capture.kept.append(foreign)
    release_finished()
    foreign_arrays[id(array.data.mem)] = ForeignArray(foreign, producer, index, stream)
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


def wait_for_writes(arrays: Sequence[Array | None], stream: int) -> None:
    """Order what other libraries have queued for these arrays before the current stream's work.

    It comes before `allocator_for`, since the stream may join a capture here.
    """
    entries = _entries([each.data.mem for each in arrays if each is not None])
    wait_for([entry.producer for entry in entries], stream)


def _entries(memories: Sequence[Any]) -> list[ForeignArray]:
    return [entry for memory in memories if (entry := foreign_arrays.get(id(memory)))]


def record_use(memories: Sequence[Any], stream: int, capture: StreamCapture | None) -> None:
    """Note that work which reads these memories was just queued on the current stream."""
    event, entries = None, _entries(memories)
    hold_back([entry.producer for entry in entries], stream)
    for entry in entries:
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
        hold_back([entry.producer], stream.ptr)  # a user's kernel records no use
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
