"""Runs a kernel's numbered tasks on several threads.

Numba's own threading layers either kill a forked child or break under concurrent callers, and
handing work over in Python costs two trips through the GIL. So the workers here stay in compiled
code, and take tasks from a work queue in shared memory. The caller takes tasks too, so a call ends
even with no worker, and a caller that finds the queue in use runs all of its own tasks.
Each thread starts on its own share of the tasks, and then steals from the others. So it tends to
read the part of a tensor that it wrote in the last call, which is still in its cache.
Results depend on how the work is cut into tasks, never on who runs them.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias

import numba
import numpy as np
from numba import types

from placeops.registry import FLOAT_DTYPES, DType

from ...threads import MAX_THREADS, borrowed_threads, get_num_threads, recorder, start_native_thread
from .jit import CALLEE, compile_entry, helper, numba_signature
from .native import (
    acquire_lock,
    allocate_lock,
    atomic_load,
    call_closure,
    call_parallel,
    closure_maker,
    compare_exchange,
    default_float_modes,
    exchange,
    fetch_add,
    get_float_modes,
    release_lock,
    set_float_modes,
    stack_fenv,
    yield_core,
)

# The queue's words. Each thread then has a cache line, the caller first: the count of unclaimed
# tasks in its share, and its lock while it sleeps on it.
_IN_USE, _UNFINISHED, _FAILED, _TASKS, _FUNCTION, _BOUND, _THREADS, _OPENMP, _JOINED = range(9)
_DEFAULT_MODES, _FLOAT_MODES = 9, 10  # with room for any platform's fenv_t
_LINE, _UNCLAIMED, _SLEEPER = 8, 24, 25

_SPIN_COUNT = 256
"""Yields before an idle worker sleeps: enough to bridge the Python between two calls."""
_NO_SCRATCH = "a kernel could not allocate its scratch memory"


@helper
def _run_one(queue: int, owner: int) -> bool:
    """Claim a task of a thread's share and run it. False if there is none."""
    counter = _UNCLAIMED + owner * _LINE
    unclaimed = atomic_load(queue, counter)
    while unclaimed > 0:
        if compare_exchange(queue, counter, unclaimed, unclaimed - 1):
            # Read only now: the job cannot end, or give way to another, before this task does.
            end = atomic_load(queue, _TASKS) * (owner + 1) // atomic_load(queue, _THREADS)
            set_float_modes(queue + 8 * _FLOAT_MODES)  # the caller may flush subnormals to zero
            function, bound = atomic_load(queue, _FUNCTION), atomic_load(queue, _BOUND)
            if not call_closure(function, bound, end - unclaimed):
                exchange(queue, _FAILED, 1)
            fetch_add(queue, _UNFINISHED, -1)
            return True
        unclaimed = atomic_load(queue, counter)
    return False


@helper
def _work(queue: int, thread: int) -> bool:
    """Run its own share, and then what is left of the others. False if there was no task."""
    threads, worked = atomic_load(queue, _THREADS), False
    for turn in range(threads if thread < threads else 0):
        while _run_one(queue, (thread + turn) % threads):
            worked = True
    return worked


def _worker_loop(queue: int, thread: int) -> None:
    lock = allocate_lock()
    while lock:
        acquire_lock(lock, 1)  # free the first time; later, a caller releases it
        idle = 0
        while idle < _SPIN_COUNT:
            if atomic_load(queue, _UNCLAIMED + thread * _LINE) and _work(queue, thread):
                idle = 0
            else:
                idle += 1
                yield_core()
        exchange(queue, _SLEEPER + thread * _LINE, lock)


@helper
def _join(_: int, queue: int) -> None:
    """Work on a borrowed thread, and leave its float modes as they were."""
    own_modes = stack_fenv()
    get_float_modes(own_modes)
    _work(queue, fetch_add(queue, _JOINED, 1))
    set_float_modes(own_modes)


_make_joining = closure_maker(_join)


@helper
def _run_all(queue: int, helpers: int, tasks: int, function: int, bound: int) -> bool:
    if helpers <= 0 or not compare_exchange(queue, _IN_USE, 0, 1):
        succeeded = True
        for task in range(tasks):
            succeeded &= call_closure(function, bound, task)
        return succeeded
    threads = helpers + 1
    get_float_modes(queue + 8 * _FLOAT_MODES)
    exchange(queue, _FUNCTION, function)
    exchange(queue, _BOUND, bound)
    exchange(queue, _THREADS, threads)
    exchange(queue, _TASKS, tasks)
    exchange(queue, _UNFINISHED, tasks)
    for thread in range(threads):
        own = tasks * (thread + 1) // threads - tasks * thread // threads
        exchange(queue, _UNCLAIMED + thread * _LINE, own)
        lock = exchange(queue, _SLEEPER + thread * _LINE, 0)
        if lock:
            release_lock(lock)
    openmp = atomic_load(queue, _OPENMP)
    if openmp:
        exchange(queue, _JOINED, 0)
        join, saved = _make_joining((queue,))
        # OpenMP may start its threads here, and they keep the modes that they start with.
        set_float_modes(atomic_load(queue, _DEFAULT_MODES))
        call_parallel(openmp, join, saved)
        set_float_modes(queue + 8 * _FLOAT_MODES)
    _work(queue, 0)
    while atomic_load(queue, _UNFINISHED):
        yield_core()
    failed = exchange(queue, _FAILED, 0)
    exchange(queue, _IN_USE, 0)
    return not failed


@functools.cache
def compile_worker() -> Any:
    return compile_entry(_worker_loop, (types.int64, types.int64), _worker_loop)


class _Pool:
    def __init__(self, openmp: int = 0) -> None:
        """Given an OpenMP runtime, it starts no threads of its own."""
        self.words = np.zeros(_UNCLAIMED + MAX_THREADS * _LINE, np.int64)
        self.queue, self.words[_OPENMP] = self.words.ctypes.data, openmp
        self.words[_DEFAULT_MODES] = default_float_modes()
        self.workers = MAX_THREADS if openmp else 0
        self.growing = threading.Lock()

    def helpers(self, tasks: int) -> int:
        """How many workers may join a job. They start at the first job that can use them."""
        wanted = min(tasks, get_num_threads()) - 1
        if self.workers < wanted:
            serve = compile_worker()
            # No thread can start at interpreter exit or at a process limit; the caller does more.
            with self.growing, contextlib.suppress(RuntimeError):
                while self.workers < wanted:
                    # A method, so that the worker keeps the queue's words alive.
                    work = functools.partial(self._serve, serve, self.workers + 1)
                    start_native_thread(work, "placeops-cpu")
                    self.workers += 1
        return wanted

    def _serve(self, serve: Callable[[int, int], None], number: int) -> None:
        serve(self.queue, number)


class _Pools(dict[int, _Pool]):
    """By `borrowed_threads`."""

    is_forked = False

    def __missing__(self, openmp: int) -> _Pool:
        # GNU's OpenMP hangs in a forked child.
        return self.setdefault(openmp, self[0] if openmp and self.is_forked else _Pool(openmp))

    def after_fork(self) -> None:
        self.clear()
        self.is_forked = True


_pools = _Pools()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.after_fork)


Launch: TypeAlias = tuple[Callable[..., bool], tuple[Any, ...]]
"""An entry, and its arguments after the queue's: the number of tasks, the settings, the arrays."""


def relaunch(launches: Iterable[Launch], most_tasks: int) -> None:
    pool = _pools[borrowed_threads.get()]
    queue, helpers = pool.queue, pool.helpers(most_tasks)
    for entry, arguments in launches:
        if not entry(queue, helpers, arguments):
            raise MemoryError(_NO_SCRATCH)


class Tasks:
    """Decorates `function(task, tasks, *settings, *arrays)`, to run for each task number.

    Each dtype is compiled at its first use, with the types that the annotations name (see `jit`).
    """

    defined: ClassVar[list["Tasks"]] = []

    def __init__(
        self, function: Callable[..., None], dtypes: tuple[str, ...] = FLOAT_DTYPES
    ) -> None:
        self.function, self.dtypes = function, dtypes
        self.defined.append(self)
        self._entries: dict[DType, Callable[..., bool]] = {}

    @classmethod
    def for_dtypes(cls, *dtypes: str) -> Callable[[Callable[..., None]], "Tasks"]:
        return functools.partial(cls, dtypes=dtypes)

    def bind(self, dtype: DType, tasks: int, *settings: Any) -> Callable[..., None]:
        """A function of the remaining arguments that runs every task."""
        entry = self._entries.get(dtype) or self._entries.setdefault(dtype, self._compile(dtype))
        leading = (tasks, *settings)

        def launch(*arrays: Any) -> None:
            queue = helpers = 0
            if tasks > 1:
                pool = _pools[borrowed_threads.get()]
                queue, helpers = pool.queue, pool.helpers(tasks)
            if not entry(queue, helpers, leading + arrays):
                raise MemoryError(_NO_SCRATCH)
            if record := recorder.get():
                record((entry, leading + arrays))

        return launch

    def _compile(self, dtype: DType) -> Any:
        assert dtype.name in self.dtypes  # or warming up would miss it
        make_closure = closure_maker(numba.njit(**CALLEE)(self.function))

        def entry(queue: int, helpers: int, bound: Any) -> bool:
            function, saved = make_closure(bound)
            return _run_all(queue, min(helpers, bound[0] - 1), bound[0], function, saved)

        entry.__qualname__ = f"{self.function.__module__}.{self.function.__name__}.entry"
        bound = types.Tuple(numba_signature(self.function, dtype)[1:])
        return compile_entry(entry, (types.int64, types.int64, bound), self.function)
