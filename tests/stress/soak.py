"""Many calls over many distinct shapes, while watching the memory of the process."""

import os
from pathlib import Path

import numpy as np

from placeops import run_op, synchronize, to_place

from .cases import call_of, forward_call, pick_kernel

_MOST_ELEMENTS = 6000


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def distinct_calls(place, dtypes=None):
    """Endless calls of the ops' preferred kernels; no two have the same input shapes."""
    rng = np.random.default_rng(0)
    seen = np.ones(2**24, bool)  # by hash, since a set would itself grow
    seen[:] = False
    while True:
        op, kernel = pick_kernel(place, rng)
        if (dtypes and kernel.dtype not in dtypes) or "cast" in op.name:  # to what a place lacks
            continue
        forward = forward_call(op, kernel.dtype, rng, _MOST_ELEMENTS)
        slot = hash(tuple(x.shape for x in forward.inputs.values())) % seen.size
        if not seen[slot]:
            seen[slot] = True
            yield call_of(op, forward, rng)


def soak(place, calls, shapes, repeats):
    """Run the next `shapes` calls, each `repeats` times. Returns the resident size then."""
    for _ in range(shapes):
        sample = next(calls)
        on_host = [sample.inputs.get(name) for name in sample.op.input_names]
        on_place = [None if x is None else to_place(x, place) for x in on_host]
        run_op(sample.op, *on_host, **sample.attrs, place=place)
        for _ in range(repeats - 1):
            run_op(sample.op, *on_place, **sample.attrs)
    synchronize(place)
    return resident_bytes()
