"""Timing on a GPU: queued calls, on inputs that rotate so that none is found in the L2 cache."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from .workloads import Workload

_BEYOND_CACHE_BYTES = 256 * 2**20
_ROUND_SECONDS = 0.04


def rotating(workload: Workload, make_call: Callable[[], Callable[[], Any]]) -> Callable[[], Any]:
    copies = -(-_BEYOND_CACHE_BYTES // workload.traffic())
    calls = itertools.cycle([make_call() for _ in range(copies)])
    return lambda: next(calls)()


def timer(synchronize: Callable[[], None], release: Callable[[], None]) -> Callable[..., float]:
    """Wall time, so that the host's share counts. Cached memory is released for the others."""

    def seconds_per_call(call: Callable[[], Any]) -> float:
        def batch(calls: int) -> float:
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            synchronize()
            return (time.perf_counter() - start) / calls

        batch(1)
        seconds = batch(max(2, int(_ROUND_SECONDS / batch(1))))
        release()
        return seconds

    return seconds_per_call
