"""Shows how far a check has come. It uses no thread, since the process may fork meanwhile."""

import contextlib
import os
import sys
import time
from collections.abc import Generator
from typing import Any

_LINE_SECONDS = 10
_BAR_CELLS = 20


def _write(text: str) -> None:
    # A closed or absent stream must not cost the report.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


def _terminal_width() -> int | None:
    """The room on a line of standard error, or None if that is no terminal."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if sys.stderr.isatty():  # some terminals wrap as soon as the last column is written
            return (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
    return None


def show_progress(work: list[Any]) -> Generator[Any, None, None]:
    """Yields the jobs, with a bar on a terminal's stderr, or else a line every 10 seconds.

    The bar is erased when the iterator ends or is closed.
    """
    shown, has_bar = time.monotonic(), False
    try:
        for done, job in enumerate(work):
            # In ASCII, a name has a known width and cannot move the cursor.
            line = f"{done} of {len(work)} cases; now {ascii(job.id)[1:-1]}"
            if width := _terminal_width():
                has_bar, bar = True, "#" * (_BAR_CELLS * done // len(work))
                _write("\r" + f"[{bar:-<{_BAR_CELLS}}] {line}"[:width].ljust(width))
            elif time.monotonic() - shown >= _LINE_SECONDS:
                shown = time.monotonic()
                _write(f"{line}\n")
            yield job
    finally:
        if has_bar:
            _write(f"\r{' ' * (_terminal_width() or 0)}\r")
