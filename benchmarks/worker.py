"""A contender's process: python -m benchmarks.worker MODULE THREADS SOCKET"""

import importlib
import os
import re
import resource
import sys
import time
import tracemalloc
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np


def _sample(x: Any, elements: int | None) -> Any:
    step = np.size(x) // elements | 1 if elements else 1
    return np.ravel(x)[::step].astype(np.float64)


def _memory(field: str) -> int:
    """Linux's figure in bytes. Other systems give only the peak."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage includes the parent's peak at the time of the fork.
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Worker:
    """Its module has `prepare(job, threads)` and `as_arrays(job, result)`, and may have `load`."""

    def __init__(self, module: str, threads: int) -> None:
        self._module: Any = importlib.import_module(module)
        self._threads = threads
        self._call: Callable[[], Any] = lambda: None
        self._model: Callable[[Any], list[Any]] = lambda inputs: []
        self._cache: list[Any] = []

    def ready(self) -> None:
        """Answered once the imports are done."""

    def prepare(self, job: Any, elements: int | None) -> tuple[float, list[Any]]:
        """The seconds up to the first result, and an even sample of about `elements` of each."""
        self._call = lambda: None  # frees the last job first
        start = time.perf_counter()
        self._call = self._module.prepare(job, self._threads)
        result = self._call()
        seconds = time.perf_counter() - start
        return seconds, [_sample(x, elements) for x in self._module.as_arrays(job, result)]

    def load(self, run: Any) -> float:
        """The seconds that it takes to load a model with its sizes open."""
        start = time.perf_counter()
        self._model = self._module.load(run, self._threads)
        return time.perf_counter() - start

    def time_each(self, runs: Sequence[Any]) -> tuple[float, list[Any]]:
        """The total seconds of one call for each run, and a sample of each call's first output."""
        seconds, samples = 0.0, []
        for run in runs:
            inputs = run.inputs(self._cache)
            start = time.perf_counter()
            first, *self._cache = self._model(inputs)
            del inputs  # freeing the old cache is part of a call's cost
            seconds += time.perf_counter() - start
            samples.append(_sample(first, 2**16))
        return seconds, samples

    def settle(self) -> None:
        """malloc's heap grows over the first ten calls or so, and each new page faults."""
        deadline = time.perf_counter() + 0.15
        for _ in range(12):
            self._call()
            if time.perf_counter() > deadline:
                break

    def time(self, seconds: float) -> float:
        # Not before now, or placeops would count towards a peer's peak memory.
        from placeops.testing.timing import seconds_per_call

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
        """Of the process, after two more calls, since a runtime may plan its buffers in those."""
        for _ in range(2):
            self._call()
        return _memory("VmHWM")

    def resident_memory(self) -> int:
        return _memory("VmRSS")


def serve(module: str, threads: int, pipe: Connection) -> None:
    os.dup2(2, 1)  # the standard output is for the tables
    worker = Worker(module, threads)
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(getattr(worker, method)(*arguments))
        except NotImplementedError as error:
            pipe.send(NotImplementedError(str(error)))
        except Exception as error:
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), Connection(int(sys.argv[3])))
