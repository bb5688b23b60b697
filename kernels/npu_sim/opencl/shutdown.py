"""Brings the OpenCL driver to rest before the interpreter ends.

A driver that is still compiling or running crashes when its libraries are unloaded. And Python ends
a daemon thread by unwinding its stack, which aborts the process if the thread is inside pyopencl.
"""

import atexit
import os
import threading
from collections.abc import Callable

driver_lock = threading.RLock()
"""Every call into the driver holds this lock. The exiting thread takes it for good."""
exiting = threading.Event()

_callbacks: list[Callable[[], object]] = []


def at_exit(callback: Callable[[], object]) -> None:
    """Callbacks run in the order given, once no other thread can call the driver."""
    _callbacks.append(callback)


class _AfterExitHandlers:
    """Runs the callbacks after every atexit handler, since a handler may wait for a thread's call.

    atexit drops its handlers only once all of them have run, which calls `__del__`.
    """

    def __init__(self) -> None:
        self.pid, self.is_due = os.getpid(), False

    def __call__(self) -> None:
        self.is_due = os.getpid() == self.pid  # a forked child has none of the driver's threads

    def __del__(self) -> None:
        if self.is_due:
            driver_lock.acquire()
            exiting.set()
            for callback in _callbacks:
                callback()


atexit.register(_AfterExitHandlers())
