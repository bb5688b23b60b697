"""How many threads the tuned kernels use, and into how many tasks they cut their work."""

import importlib.machinery
import importlib.util
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from placeops.registry import ScopedValue, available_cores, forget_plans, is_integer, require

MAX_THREADS = 1024
_TASKS_PER_THREAD = 4
"""More tasks than threads let the others cover for one that wakes late."""
_MIN_TASK_BYTES = 128 * 1024
_MIN_THREADED_TASKS = 4
"""Waking a thread costs the caller about as much as this many of the smallest tasks would gain."""


def _default_thread_count() -> int:
    cores = available_cores()
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) else cores


_thread_count = min(_default_thread_count(), MAX_THREADS)
_unhelped = ScopedValue[bool]()
recorder = ScopedValue[Callable[[Any], None]]()
"""It is told of each launch that this thread makes; see `tuned/runtime/recording.py`."""
borrowed_threads = ContextVar("borrowed_threads", default=0)
"""If it is set to `loaded_openmp()`, tasks run on the threads of that OpenMP runtime."""


def loaded_openmp() -> int:
    """The address of GOMP_parallel, which LLVM's runtime has too. 0 if none is loaded globally."""
    import ctypes

    function = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if os.name == "posix" else None
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


def start_native_thread(work: Callable[[], object], name: str) -> None:
    """Start a daemon thread of the operating system.

    Under gevent or eventlet a `threading.Thread` is a greenlet, which would never give control
    back from compiled code. They patch the imported `_thread`, so this takes a fresh copy of it.
    """
    spec = importlib.machinery.ModuleSpec("_thread", importlib.machinery.BuiltinImporter())
    native = importlib.util.module_from_spec(spec)
    importlib.machinery.BuiltinImporter.exec_module(native)
    started = native.allocate_lock()

    def run() -> None:
        try:
            threading.current_thread().name = name  # which also shows it to threading.enumerate
        finally:
            started.release()
        work()

    started.acquire()
    native.start_new_thread(run, ())
    started.acquire()


def get_num_threads() -> int:
    """The most threads that one tuned CPU kernel uses."""
    return 1 if _unhelped.get() else _thread_count


def set_num_threads(count: int) -> None:
    """Limit the threads of the tuned CPU kernels, for the whole process."""
    global _thread_count
    require(
        is_integer(count) and 1 <= count <= MAX_THREADS,
        f"the number of threads must be an integer from 1 to {MAX_THREADS}, got {count!r}.",
    )
    _thread_count = int(count)
    forget_plans()


def calling_thread_only() -> AbstractContextManager[object]:
    """Have this thread run all of its kernels' tasks. They are cut as before, so plans hold."""
    return _unhelped.bind(True)


def thread_count() -> int:
    """The threads that plans are made for."""
    return _thread_count


def task_count(work_bytes: int) -> int:
    """Into how many tasks to cut work that costs as much as streaming `work_bytes`."""
    affordable = work_bytes // _MIN_TASK_BYTES
    if affordable < _MIN_THREADED_TASKS or _thread_count == 1:
        return 1
    return min(affordable, _thread_count * _TASKS_PER_THREAD)


def affordable_tasks(work_bytes: int, scratch_bytes: int) -> int:
    """How many tasks can have this much scratch each, and together under a tenth of the work."""
    return max(work_bytes // (12 * scratch_bytes), 1)
