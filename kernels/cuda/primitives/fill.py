"""Launches fill.cu."""

import numpy as np

from placeops.kernels.common import ceil_div

from ..schedule import VECTOR_BYTES, Buffer, Schedule
from ..sources import Source

_THREADS = 256


def fill(schedule: Schedule, out: Buffer, value: float) -> None:
    """Queue a launch that sets every element to `value`, rounded once."""
    if out.size == 0:
        return
    with np.errstate(all="ignore"):
        # ml_dtypes converts through float32, which would round twice.
        element = _round_to_odd(value) if out.dtype.name == "bfloat16" else value
        pattern = np.full(VECTOR_BYTES // out.dtype.itemsize, element).astype(out.dtype)
    schedule.launch(
        Source.of("primitives/fill.cu"),
        "fill",
        ceil_div(out.nbytes, _THREADS * VECTOR_BYTES),
        _THREADS,
        out=out,
        bytes=out.nbytes,
        halves=pattern.view(np.uint64).tolist(),
    )


def _round_to_odd(value: float) -> float:
    """As in convert.cuh."""
    nearest = np.float32(value)
    truncated = int(nearest.view(np.uint32)) - (abs(float(nearest)) > abs(value))
    return float(np.uint32(truncated | (float(nearest) != value)).view(np.float32))
