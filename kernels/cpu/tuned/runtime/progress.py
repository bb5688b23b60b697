"""Tells a user at a terminal that kernels are being compiled, which can take a minute."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from numba.core import event

_compiled: list[float] = []
"""The seconds that each kernel has taken."""


def _write(line: str) -> None:
    """In place of the line before. It leaves the cursor at the start, for whatever comes next."""
    with contextlib.suppress(OSError, ValueError):  # a lost terminal must not cost the call
        width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
        print(f"\r{line[:width]:{width}}\r", end="", file=sys.stderr, flush=True)


class _StatusLine(event.Listener):  # type: ignore[misc]
    """Numba reports each function that it compiles, and none that it loads from its cache."""

    def __init__(self, name: str) -> None:
        self.name, self.thread, self.is_shown = name, threading.get_ident(), False
        self.start = time.monotonic()

    def on_start(self, _: Any) -> None:
        if threading.get_ident() == self.thread:
            self.is_shown, seconds = True, sum(_compiled) + time.monotonic() - self.start
            count = f"kernel {len(_compiled) + 1}, {seconds:.0f} s so far"
            _write(f"placeops: compiling {self.name} for its first use ({count})")

    on_end = on_start


def _is_at_a_terminal() -> bool:
    """Whoever has replaced sys.stderr, as a progress bar does, is in charge of the screen."""
    stream = sys.__stderr__
    return stream is not None and sys.stderr is stream and not stream.closed and stream.isatty()


@contextlib.contextmanager
def showing_progress(module: str) -> Iterator[None]:
    """For a block that compiles a kernel of this module, or finds it in the cache."""
    if not _is_at_a_terminal():
        yield
        return
    status = _StatusLine(module.rpartition(".tuned.")[2])
    try:
        with event.install_listener("numba:compile", status):
            yield
    finally:
        if status.is_shown:
            _compiled.append(time.monotonic() - status.start)
            _write("")
