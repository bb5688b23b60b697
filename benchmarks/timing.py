"""Times each contender in a process of its own, in alternating rounds, and compares results."""

import contextlib
import importlib
import multiprocessing
import os
import re
import resource
import signal
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from placeops.testing.timing import ROUND_SECONDS, seconds_per_call

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "placeops-benchmarks")
"""For the models, and for what torch.compile builds."""

_OUT_OF_THE_RACE = 2
"""A peer this many times slower than the fastest peer sits out the later rounds."""
_TOLERANCE = {"float64": 1e-7, "float32": 2e-3, "float16": 2e-2, "bfloat16": 0.1}
"""Of a result's norm. It tells another function from rounding, and is no test of accuracy."""


class Worker:
    """What a contender's process does. Its module has `prepare(job, threads)`."""

    def __init__(self, module: str, threads: int) -> None:
        self._module: Any = importlib.import_module(f"{__package__}.{module}")
        self._threads = threads
        self._call: Callable[[], Any] = lambda: None

    def ready(self) -> None:
        """Answered once the imports are done."""

    def prepare(self, job: Any, elements: int | None) -> tuple[float, list[Any]]:
        """The seconds up to the first result, and an even sample of about `elements` of each."""
        self._call = lambda: None  # frees the last job first
        start = time.perf_counter()
        self._call = self._module.prepare(job, self._threads)
        result = self._call()
        seconds = time.perf_counter() - start
        samples = []
        for x in self._module.as_arrays(job, result):
            step = np.size(x) // elements | 1 if elements else 1
            samples.append(np.ravel(x)[::step].astype(np.float64))
        return seconds, samples

    def time(self, seconds: float) -> float:
        return seconds_per_call(self._call, seconds)

    def scratch(self) -> int:
        """The most memory that a call holds beyond its results."""
        tracemalloc.start()
        result = self._call()
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        del result
        return peak - kept

    def peak_memory(self) -> int:
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # On Linux, getrusage includes the parent's peak at the time of the fork.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _serve(module: str, threads: int, pipe: Connection) -> None:
    os.dup2(2, 1)  # the standard output is for the tables
    worker = Worker(module, threads)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(worker, method)(*arguments))
        except NotImplementedError as error:
            pipe.send(NotImplementedError(str(error)))
        except Exception as error:
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))


class Contender:
    """A library in its own process, which is stopped between turns since thread pools spin."""

    def __init__(self, package: str, name: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.name = name
        self._pipe, theirs = context.Pipe()
        module = f"{package}.{re.sub('[ .]', '_', name.lower())}"
        self._process = context.Process(target=_serve, args=(module, threads, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of its Worker."""
        assert self._process.pid is not None
        os.kill(self._process.pid, signal.SIGCONT)
        try:
            self._pipe.send((method, arguments))
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise SystemExit(f"The process for {self.name} died; is it installed?") from None
        os.kill(self._process.pid, signal.SIGSTOP)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


@contextlib.contextmanager
def contenders(package: str, names: Sequence[str], threads: int) -> Iterator[dict[str, Contender]]:
    """Each name is that of a module in the package, with underscores for dots and spaces."""
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they would handicap NumPy's BLAS
        os.environ.pop(variable, None)
    os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads))
    started = {name: Contender(package, name, threads) for name in names}
    try:
        for each in started.values():
            each.ask("ready")
        yield started
    finally:
        for each in started.values():
            each.close()


@dataclass
class Race:
    """By contender."""

    seconds: dict[str, float] = field(default_factory=dict)
    """Per call in the best round, since other load on the machine only ever adds time."""
    first_seconds: dict[str, float] = field(default_factory=dict)
    differences: dict[str, float] = field(default_factory=dict)
    """The largest between a peer's results and ours."""
    problems: dict[str, str] = field(default_factory=dict)
    """Why a peer did not run, or how it disagrees with us."""

    def ranked(self, peers: Sequence[str]) -> list[str]:
        """Those that ran, the fastest first."""
        return sorted(self.seconds.keys() & peers, key=self.seconds.__getitem__)


def disagreement(ours: Sequence[Any], theirs: Sequence[Any], dtype: str) -> str:
    """Nothing, unless they are results of different functions."""
    for x, y in zip(ours, theirs, strict=True):
        error, norm = np.linalg.norm(x - y), np.linalg.norm(x)
        if not error <= _TOLERANCE[dtype] * norm:
            return f"its result is {error:.2g} from ours, whose norm is {norm:.2g}"
    return ""


def race(
    job: Any,
    entrants: Sequence[Contender],
    peers: Sequence[str],
    rounds: int,
    seconds: float = ROUND_SECONDS,
    elements: int | None = 2**16,
) -> Race:
    """Ours is the first entrant. A peer that disagrees with it is noted, and still timed."""
    result, ours, running = Race(), None, []
    for each in entrants:
        name = each.name
        try:
            result.first_seconds[name], samples = each.ask("prepare", job, elements)
        except RuntimeError as error:
            if name not in peers:
                raise SystemExit(f"{name} cannot run {job}: {error}") from None
            if not isinstance(error, NotImplementedError):  # which says that it has no such op
                result.problems[name] = "it did not run. " + " ".join(str(error).split())[:120]
            continue
        running.append(each)
        ours = samples if ours is None else ours
        if name in peers:
            pairs = zip(ours, samples, strict=True)
            result.differences[name] = max(float(abs(x - y).max()) for x, y in pairs)
            if problem := disagreement(ours, samples, job.least_dtype):
                result.problems[name] = problem
    times = result.seconds
    for _ in range(rounds):
        for each in running:
            times[each.name] = min(each.ask("time", seconds), times.get(each.name, np.inf))
        if ranked := result.ranked(peers):
            limit = _OUT_OF_THE_RACE * times[ranked[0]]
            running = [x for x in running if x.name not in peers or times[x.name] < limit]
    return result
