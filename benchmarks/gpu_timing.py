"""Times the device and the host apart, on inputs that rotate so that none is in the L2 cache."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from .workloads import Workload

_BEYOND_CACHE_BYTES, _MAX_COPIES = 256 * 2**20, 32
_ROUNDS, _ROUND_SECONDS, _SLOW_SECONDS = 5, 0.005, 0.2
_MAX_CALLS = 32
"""Few enough that their launches fit the driver's queue, which would otherwise block the host."""


class Timing(NamedTuple):
    """Seconds per call."""

    device: float
    host: float
    waits: bool = False
    """Did the host wait for the device? Then each time includes some of the other."""

    @property
    def total(self) -> float:
        """In a loop of calls the two overlap, and the slower sets the pace."""
        return max(self.device, self.host)


class Stream(Protocol):
    def host_clock(self) -> float: ...

    def stall(self, seconds: float) -> None:
        """Queue a kernel that only takes time."""

    def record(self) -> Any:
        """Queue an event, with the methods of `torch.cuda.Event`."""


def rotating(workload: Workload, make_call: Callable[[], Callable[[], Any]]) -> Callable[[], Any]:
    copies = min(-(-_BEYOND_CACHE_BYTES // workload.traffic()), _MAX_COPIES)
    calls = itertools.cycle([make_call() for _ in range(copies)])
    return lambda: next(calls)()


def measure(call: Callable[[], Any], stream: Stream) -> Timing:
    """The median of a few rounds.

    The host queues a round behind a stalled stream. So it never waits for the device, and the
    device then finds all of its work queued and never waits for the host.
    """

    def run(calls: int, stall: float) -> Timing:
        stream.stall(stall)
        first, start = stream.record(), stream.host_clock()
        for _ in range(calls):
            call()
        host, last = stream.host_clock() - start, stream.record()
        waits = first.query()
        last.synchronize()
        return Timing(first.elapsed_time(last) / 1e3 / calls, host / calls, waits)

    run(1, 0)  # compiles, and fills the memory pool
    guess = run(1, 0)
    if guess.total > _SLOW_SECONDS:
        return guess._replace(waits=guess.host > guess.device / 2)
    calls = max(1, min(int(_ROUND_SECONDS / guess.total), _MAX_CALLS))
    rounds = [run(calls, 2 * calls * guess.host + 1e-3) for _ in range(_ROUNDS)]
    waits = all(each.waits for each in rounds)
    if waits:  # the stall would count as the host's time
        rounds = [run(calls, 0) for _ in range(_ROUNDS)]
    else:  # a round in which the host fell behind says nothing of the device
        rounds = [each for each in rounds if not each.waits]
    device, host, _ = map(statistics.median, zip(*rounds, strict=True))
    return Timing(device, host, waits)
