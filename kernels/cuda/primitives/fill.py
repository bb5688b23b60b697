"""Launches fill.cu."""

import numpy as np

from placeops.kernels.common import ceil_div
from placeops.registry import rounded

from ..schedule import VECTOR_BYTES, Buffer, Schedule
from ..sources import Source

_THREADS = 256


def fill(schedule: Schedule, out: Buffer, value: float) -> None:
    """Queue a launch that sets every element to `value`, rounded once."""
    if out.size == 0:
        return
    pattern = rounded(np.full(VECTOR_BYTES // out.dtype.itemsize, value), out.dtype)
    schedule.launch(
        Source.of("primitives/fill.cu"),
        "fill",
        ceil_div(out.nbytes, _THREADS * VECTOR_BYTES),
        _THREADS,
        out=out,
        bytes=out.nbytes,
        halves=pattern.view(np.uint64).tolist(),
    )
