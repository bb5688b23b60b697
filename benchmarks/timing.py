"""Times each contender in a process of its own, in alternating rounds."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from .workloads import Workload

_ROUND_SECONDS = 0.04
_OUT_OF_THE_RACE = 3
"""A peer this many times slower than the fastest peer sits out the later rounds."""


def seconds_per_call(call: Callable[[], Any]) -> float:
    """The median over one round, of batches long enough for the clock."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls

    first = batch(1)
    if first > 4 * _ROUND_SECONDS:
        return first
    calls = max(1, int(5e-4 / batch(1)))
    samples: list[float] = []
    deadline = time.perf_counter() + _ROUND_SECONDS
    while len(samples) < 3 or time.perf_counter() < deadline:
        samples.append(batch(calls))
    return statistics.median(samples)


def scratch_bytes(call: Callable[[], Any]) -> int:
    """The most memory that a call holds beyond its results."""
    tracemalloc.start()
    result = call()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del result
    return peak - kept


def _serve(name: str, threads: int, pipe: Connection) -> None:
    module: Any = importlib.import_module(f"{__package__}.contenders.{name}")
    measure = getattr(module, "seconds_per_call", seconds_per_call)
    call: Any = None
    while True:
        request = pipe.recv()
        try:
            if isinstance(request, Workload):
                call = None  # frees the last workload first
                call = module.prepare(request, threads)
                call()
                pipe.send(None)
            else:
                pipe.send(measure(call) if request == "time" else scratch_bytes(call))
        except Exception as error:
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))


class Contender:
    """A library in its own process, which is stopped between turns since thread pools spin."""

    def __init__(self, name: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.name = name
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, threads, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, request: Any) -> Any:
        assert self._process.pid is not None
        os.kill(self._process.pid, signal.SIGCONT)
        try:
            self._pipe.send(request)
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise SystemExit(f"The process for {self.name} died; is it installed?") from None
        os.kill(self._process.pid, signal.SIGSTOP)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._process.kill()


@contextlib.contextmanager
def contenders(names: Sequence[str], threads: int) -> Iterator[dict[str, Contender]]:
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they would handicap NumPy's BLAS
        os.environ.pop(variable, None)
    os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads))
    started = {name: Contender(name, threads) for name in names}
    try:
        yield started
    finally:
        for each in started.values():
            each.close()


def race(
    workload: Workload, field: Sequence[Contender], peers: Sequence[str], rounds: int
) -> tuple[dict[str, float], dict[str, str]]:
    """Each contender's seconds per call, and the reason for each peer that cannot run.

    The best round counts, since other load on the machine only ever adds time.
    """
    times: dict[Contender, list[float]] = {}
    refusals = {}
    for contender in field:
        try:
            contender.ask(workload)
            times[contender] = []
        except RuntimeError as error:
            if contender.name not in peers:
                raise
            refusals[contender.name] = " ".join(str(error).split())[:120]
    running = list(times)
    for _ in range(rounds):
        for contender in running:
            times[contender].append(contender.ask("time"))
        best = min((min(times[each]) for each in running if each.name in peers), default=0)
        running = [
            each
            for each in running
            if each.name not in peers or min(times[each]) < _OUT_OF_THE_RACE * best
        ]
    return {each.name: min(samples) for each, samples in times.items()}, refusals
