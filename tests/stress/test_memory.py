"""Memory stays flat over many shapes. The long form watches resident memory, which is too noisy
over a short run; this one counts Python's blocks, which every plan and array holds."""

import gc
import sys

import pytest

from placeops.program import expansion, tensor
from placeops.registry import state
from tests.stress.soak import distinct_calls, soak
from tests.support import run_python

SHAPES = 150


@pytest.mark.slow
def test_new_shapes_leave_nothing_behind(place):
    calls = distinct_calls(place, ["float32"])

    def blocks_after_more_shapes():
        soak(place, calls, SHAPES, repeats=2)
        state.forget_plans()  # that cache's bound is tested with the registry
        expansion._cached_expansion.cache_clear()  # and these are bounded too
        tensor._scalar.cache_clear()
        gc.collect()
        return sys.getallocatedblocks()

    # A kernel's first use adds blocks once, and a leak adds them in every round.
    before = blocks_after_more_shapes()
    for _ in range(10):
        growth = blocks_after_more_shapes() - before
        before += growth
        if growth < SHAPES / 2:
            break
    assert growth < SHAPES / 2


@pytest.mark.places("npu")
def test_work_that_is_queued_faster_than_it_runs_does_not_pile_up(place_name):
    code = f"""
        import numpy as np, placeops
        from tests.stress import places, soak
        x = placeops.to_place(np.ones((200, 200), np.float32), places.enter({place_name!r}))
        def resident_after(calls):
            for _ in range(calls):
                placeops.run_op("exp", x)
            return soak.resident_bytes()
        before = resident_after(2_000)
        print(resident_after(15_000) - before)
    """
    assert int(run_python(code)) < 4 * 2**20  # each launch that waits holds over 1 KiB
