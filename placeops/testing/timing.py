"""The one timer of `placeops bench` and of the repository's benchmark."""

import statistics
import time
from collections.abc import Callable

ROUND_SECONDS = 0.04
_BATCH_SECONDS = 5e-4
"""The least time for a batch: enough to hide the clock's cost and one wait for the device."""


def seconds_per_call(
    call: Callable[[], object],
    seconds: float = ROUND_SECONDS,
    synchronize: Callable[[], object] = lambda: None,
) -> float:
    """The median over a round of about `seconds`, for a call that has run before.

    Calls are queued in batches, and a batch's time ends when the device has finished it.
    """

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        return (time.perf_counter() - start) / calls

    synchronize()
    first = batch(1)
    if first > seconds:
        return first
    calls, samples = 1, [first]
    while samples[0] * calls < _BATCH_SECONDS:
        calls *= 4
        samples = [batch(calls)]
    deadline = time.perf_counter() + seconds
    while len(samples) < 3 or time.perf_counter() < deadline:
        samples.append(batch(calls))
    return statistics.median(samples)


def best_seconds(
    call: Callable[[], object], seconds: float, synchronize: Callable[[], object]
) -> float:
    """The best of the rounds that fit in `seconds`, since other load only ever adds time."""
    deadline, each = time.perf_counter() + seconds, min(seconds, ROUND_SECONDS)
    best = seconds_per_call(call, each, synchronize)
    while time.perf_counter() < deadline:
        best = min(best, seconds_per_call(call, each, synchronize))
    return best


def duration(seconds: float) -> str:
    if seconds < 999.5e-6:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
