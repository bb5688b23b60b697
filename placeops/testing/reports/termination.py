"""Treats SIGTERM as Ctrl-C, so that a check that a CI server cancels still leaves its report."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

_DEFAULTS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}
_GRACE_SECONDS = 1


class Terminated(KeyboardInterrupt):
    """SIGTERM, under `terminating_as_interrupt`."""


class Termination:
    """The handler. It remembers the signal, since the exception may be replaced on its way up."""

    def __init__(self) -> None:
        self.came, self._raised_at = False, -math.inf

    def __call__(self, number: int, frame: object) -> None:
        # `timeout` signals the process and then its group, and the second must not cut the report.
        if time.monotonic() - self._raised_at > _GRACE_SECONDS:
            self.came, self._raised_at = number == signal.SIGTERM, time.monotonic()
            raise Terminated if self.came else KeyboardInterrupt


def _restore() -> None:
    for number, default in _DEFAULTS.items():
        if isinstance(signal.getsignal(number), Termination):
            signal.signal(number, default)


if hasattr(os, "register_at_fork"):  # a child that hangs in a kernel would never run the handler
    os.register_at_fork(after_in_child=_restore)


@contextlib.contextmanager
def terminating_as_interrupt(*, with_ctrl_c: bool = False) -> Iterator[Termination]:
    """Has SIGTERM raise `Terminated`, if this is the main thread and nothing else handles it.

    `with_ctrl_c` also drops the echo of a SIGINT, which is for a command to decide.
    """
    handler = signal.getsignal(signal.SIGTERM)
    termination = handler if isinstance(handler, Termination) else Termination()
    if threading.current_thread() is not threading.main_thread() or handler != signal.SIG_DFL:
        yield termination
        return
    try:
        signal.signal(signal.SIGTERM, termination)
        if with_ctrl_c and signal.getsignal(signal.SIGINT) == signal.default_int_handler:
            signal.signal(signal.SIGINT, termination)
        yield termination
    finally:
        _restore()
