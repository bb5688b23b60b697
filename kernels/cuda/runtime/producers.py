"""Orders our stream and that of an array's producer, in both directions, with no wait on the host.

DLPack and `__cuda_array_interface__` order only the producer's earlier writes before our reads. Its
later writes must also come after them.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cupy as cp
from cupy.cuda import runtime

from placeops.registry import require

from .stream_capture import capture_on


class Producer(NamedTuple):
    """The streams on which another library may write an array. None is an unknown one."""

    current: Callable[[], int | None]
    """Asks for the stream each time, since one that was named earlier may be gone."""
    first: int | None = None
    """torch's stream when the array came in. torch never destroys its streams."""


def producer_of(foreign: Any, index: int) -> Producer:
    if isinstance(foreign, getattr(sys.modules.get("torch"), "Tensor", ())):
        current = _torch_stream_on(index)
        return Producer(current, current())
    return Producer(functools.partial(_interface_stream, foreign))


@functools.cache
def _torch_stream_on(index: int) -> Callable[[], int | None]:
    """All tensors of a device share this function, so a call asks torch only once."""
    torch = sys.modules["torch"]

    def current() -> int | None:
        try:
            stream = torch.cuda.current_stream(torch.device("cuda", index))
        except AssertionError:  # a torch with no CUDA, and a subclass whose memory is not torch's
            return None
        return int(stream.cuda_stream or runtime.streamLegacy)

    return current


def _interface_stream(foreign: Any) -> int | None:
    try:
        stream = foreign.__cuda_array_interface__.get("stream")
    except Exception:  # DLPack takes arrays that the interface refuses, such as bfloat16 ones
        return None
    return None if stream is None else int(stream or runtime.streamLegacy)


def wait_for(producers: Iterable[Producer], stream: int) -> None:
    """Makes our stream wait for what the producers have queued.

    If a producer is being captured, our stream joins that capture. A capture cannot wait for work
    outside it, so whoever launches the graph orders the two.
    """
    for other in _other_streams(producers, stream):
        ours, theirs = capture_on(stream), capture_on(other)
        require(
            not theirs or stream > runtime.streamLegacy,
            "an input's library is capturing a CUDA graph, which CuPy's default stream cannot "
            "join.\nMake the capturing stream CuPy's current one, or use placeops.interop.torch.",
        )
        if ours in (None, theirs):
            _order(other, stream)


def hold_back(producers: Iterable[Producer], stream: int) -> None:
    """Makes the producers' later work wait for what our stream has queued."""
    for other in _other_streams(producers, stream):
        if capture_on(stream) is capture_on(other):
            _order(stream, other)


def _other_streams(producers: Iterable[Producer], stream: int) -> set[int]:
    found = {x for each in set(producers) for x in (each.current(), each.first) if x}
    return found - {stream or runtime.streamLegacy}


def _order(earlier: int, later: int) -> None:
    event = cp.cuda.Event(disable_timing=True)
    runtime.eventRecord(event.ptr, earlier)
    runtime.streamWaitEvent(later, event.ptr)
