"""Launches gather.cu."""

import math

from placeops.kernels.common import ceil_div

from ..schedule import Buffer, Schedule
from ..sources import Source

_THREADS, _WORDS_PER_THREAD = 256, 4


def gather(
    schedule: Schedule, x: Buffer, indices: Buffer, out: Buffer, extremes: Buffer | None, axis: int
) -> None:
    if indices.size == 0:
        return
    slice_bytes = math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize
    word = math.gcd(slice_bytes, x.alignment, out.alignment)
    words = out.nbytes // word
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
