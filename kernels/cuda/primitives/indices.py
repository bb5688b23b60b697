"""Waits to learn whether a kernel's indices were in range. indices.cuh is the device's side."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from cupy.cuda import runtime

from placeops.kernels.common import require_indices
from placeops.registry import require

from ..runtime.stream_capture import capture_on
from ..schedule import Buffer, Schedule


@dataclass
class RefuseCapture:
    """Raises if the stream is being captured, since a wait would invalidate the capture.

    It is the first step, so the capture is left as it was.
    """

    op: str
    waits: bool = True

    def bind(self, device: int) -> Callable[[Sequence[int], int], None]:
        problem = (
            f"{self.op} waits for the GPU to check its indices, but the stream is being captured.\n"
            "Call it outside the capture."
        )
        return lambda addresses, stream: require(not capture_on(stream), problem)


@dataclass
class CheckIndices:
    """Raises if the kernel met an index that is out of range."""

    op: str
    extremes: Buffer
    axis_size: int
    waits: bool = True

    def bind(self, device: int) -> Callable[[Sequence[int], int], None]:
        slot, size, kind = self.extremes.slot, self.extremes.nbytes, runtime.memcpyDeviceToHost

        def step(addresses: Sequence[int], stream: int) -> None:
            found = (ctypes.c_int64 * 2)()
            runtime.memcpyAsync(ctypes.addressof(found), addresses[slot], size, kind, stream)
            runtime.streamSynchronize(stream)
            require_indices(found[0], found[1], self.axis_size, self.op)

        return step


@contextlib.contextmanager
def checking_indices(schedule: Schedule, op: str, axis_size: int) -> Iterator[Buffer]:
    """Wraps a kernel's steps in a check of its indices.

    Yields the buffer that `check_index` in indices.cuh writes to.
    """
    extremes = schedule.scratch(2, "int64")
    schedule.steps.append(RefuseCapture(op))
    schedule.zero(extremes)
    yield extremes
    schedule.steps.append(CheckIndices(op, extremes, axis_size))
