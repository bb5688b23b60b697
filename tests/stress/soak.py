"""Many calls over many distinct shapes, while watching the memory of the process."""

import gc
import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from placeops import run_op, synchronize, to_place

from .cases import call_of, forward_call, pick_kernel

_MOST_ELEMENTS = 6000


class Usage(NamedTuple):
    resident_bytes: int
    python_blocks: int


def usage():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Usage(pages * os.sysconf("SC_PAGE_SIZE"), sys.getallocatedblocks())


def distinct_calls(place, dtypes=None):
    """Endless calls of the ops' preferred kernels; no two have the same input shapes."""
    rng = np.random.default_rng(0)
    seen = np.ones(2**24, bool)  # by hash, since a set would itself grow
    seen[:] = False
    while True:
        op, kernel = pick_kernel(place, rng)
        if (dtypes and kernel.dtype not in dtypes) or op.name == "cast":  # to what a place lacks
            continue
        forward = forward_call(op, kernel.dtype, rng, _MOST_ELEMENTS)
        slot = hash(tuple(x.shape for x in forward.inputs.values())) % seen.size
        if not seen[slot]:
            seen[slot] = True
            yield call_of(op, forward, rng)


def soak(place, calls, shapes, repeats):
    """Run the next `shapes` calls, each `repeats` times, and return the usage after them."""
    for _ in range(shapes):
        sample = next(calls)
        on_host = [sample.inputs.get(name) for name in sample.op.input_names]
        on_place = [None if x is None else to_place(x, place) for x in on_host]
        run_op(sample.op.name, *on_host, **sample.attrs, place=place)
        for _ in range(repeats - 1):
            run_op(sample.op.name, *on_place, **sample.attrs)
    synchronize(place)
    return usage()
