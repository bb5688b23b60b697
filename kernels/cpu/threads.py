"""How many threads the tuned kernels use, and the pool that lends them.

Numba's own threading layers either kill a forked child or break under concurrent callers. Here
every thread runs the same serial, GIL-free function, and they claim its tasks from a counter.
The caller takes part, so a call finishes even if every worker is busy or gone.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.registry import require

_TASKS_PER_THREAD = 4
"""More tasks than threads let the others cover for one that wakes late."""
_MIN_TASK_BYTES = 192 * 1024
_MIN_THREADED_TASKS = 4
"""Waking a thread costs about as much as streaming this many of the smallest tasks."""
_ALONE = np.zeros(0, np.int64)


def _default_thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores or 1, int(limit)) if limit.isdecimal() and int(limit) else cores or 1


_thread_count = _default_thread_count()


def get_num_threads() -> int:
    """The most threads that one tuned CPU kernel uses."""
    return _thread_count


def set_num_threads(count: int) -> None:
    """Limit the threads of the tuned CPU kernels, for the whole process."""
    global _thread_count
    require(
        isinstance(count, int | np.integer) and not isinstance(count, bool) and count >= 1,
        f"the number of threads must be an integer >= 1, got {count!r}.",
    )
    _thread_count = int(count)


def task_count(work_bytes: int) -> int:
    """Into how many tasks to cut work that costs as much as streaming `work_bytes`."""
    affordable = work_bytes // _MIN_TASK_BYTES
    if affordable < _MIN_THREADED_TASKS or _thread_count == 1:
        return 1
    return min(affordable, _thread_count * _TASKS_PER_THREAD)


class _Job:
    """One thread's share of a call. Whoever holds `running` may use `call`."""

    __slots__ = ("call", "running")

    def __init__(self, call: Callable[[], object]) -> None:
        self.call: Callable[[], object] | None = call
        self.running = threading.Lock()


class _Pool:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self.workers = 0
        self.growing = threading.Lock()

    def grow(self, workers: int) -> None:
        # No thread can start at interpreter exit or at a process limit; the caller then does more.
        with self.growing, contextlib.suppress(RuntimeError):
            while self.workers < workers:
                threading.Thread(target=self._serve, name="placeops-cpu", daemon=True).start()
                self.workers += 1

    def _serve(self) -> None:
        while True:
            job = self.jobs.get()
            # A kernel allocates only before it claims a task, so the others make up for this one.
            with job.running, contextlib.suppress(MemoryError):
                if job.call is not None:
                    job.call()


_pool = _Pool()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Pool.__init__(_pool))


def run_tasks(kernel: Callable[..., None], tasks: int, *arguments: Any) -> None:
    """Run `kernel(progress, tasks, *arguments)` on as many threads as it has use for."""
    if tasks == 1 or _thread_count == 1:
        kernel(_ALONE, tasks, *arguments)
        return
    progress = np.zeros(2, np.int64)

    def call() -> None:
        kernel(progress, tasks, *arguments)

    helpers = min(tasks, _thread_count) - 1
    if _pool.workers < helpers:
        _pool.grow(helpers)
    jobs = [_Job(call) for _ in range(min(helpers, _pool.workers))]
    for job in jobs:
        _pool.jobs.put(job)
    try:
        call()
    finally:
        for job in jobs:
            with job.running:  # waits for a worker that has started, and cancels one that has not
                job.call = None
