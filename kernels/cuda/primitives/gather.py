"""Launches gather.cu, and waits to learn whether the indices were in range."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cupy.cuda import runtime

from placeops.kernels.common import ceil_div
from placeops.kernels.composite.array_primitives import require_indices

from ..schedule import Buffer, Schedule
from ..sources import Source

_THREADS, _WORDS_PER_THREAD = 256, 4


@dataclass
class CheckIndices:
    """Raises if the kernel met an index that is out of range."""

    extremes: Buffer
    axis_size: int
    waits: bool = True

    def bind(self, device: int) -> Callable[[Sequence[int], int], None]:
        slot, size, kind = self.extremes.slot, self.extremes.nbytes, runtime.memcpyDeviceToHost

        def step(addresses: Sequence[int], stream: int) -> None:
            found = (ctypes.c_int64 * 2)()
            runtime.memcpyAsync(ctypes.addressof(found), addresses[slot], size, kind, stream)
            runtime.streamSynchronize(stream)
            require_indices(found[0], found[1], self.axis_size)

        return step


def gather(schedule: Schedule, x: Buffer, indices: Buffer, out: Buffer, axis: int) -> None:
    if indices.size == 0:
        return
    slice_bytes = math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize
    word = math.gcd(slice_bytes, x.alignment, out.alignment)
    words = out.nbytes // word
    extremes = schedule.scratch(2, "int64")
    schedule.zero(extremes)
    schedule.launch(
        Source.of("primitives/gather.cu", Index=indices.dtype, WORDS_PER_THREAD=_WORDS_PER_THREAD),
        f"gather_{word}",
        ceil_div(max(words, indices.size), _THREADS * _WORDS_PER_THREAD),
        _THREADS,
        x=x,
        indices=indices,
        out=out,
        extremes=extremes,
        words=words,
        axis_size=x.shape[axis],
        slice_words=max(slice_bytes // word, 1),
        count=indices.size,
    )
    schedule.steps.append(CheckIndices(extremes, x.shape[axis]))
