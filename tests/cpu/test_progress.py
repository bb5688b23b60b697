"""The status line of a first run, as a terminal gets it."""

import contextlib
import os
import pty
import subprocess
import sys
import termios

import pytest

from tests.support import ROOT

FIRST_CALL = """
import numpy as np, placeops
print(placeops.run_op("silu", np.zeros(3, np.float32)))
"""
COLUMNS = 60


def start(code, cache, stderr):
    return subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | {"NUMBA_CACHE_DIR": str(cache)},
        stdout=subprocess.PIPE,
        stderr=stderr,
    )


def on_a_terminal(cache):
    """What the first call writes to it."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, COLUMNS))
    with start(FIRST_CALL, cache, terminal) as process:
        os.close(terminal)
        written = b""
        with contextlib.suppress(OSError):  # Linux's end of file, for a terminal
            while chunk := os.read(screen, 4096):
                written += chunk
        os.close(screen)
        assert process.stdout.read().strip() == b"[0. 0. 0.]", written
    return written.decode()


@pytest.mark.thorough
def test_a_terminal_sees_one_line_while_caches_are_cold_and_nothing_later(tmp_path):
    *lines, last = filter(None, on_a_terminal(tmp_path).split("\r"))
    assert lines[0].startswith("placeops: compiling ")
    assert {len(line) for line in lines} == {COLUMNS - 1}
    assert last.isspace()
    assert on_a_terminal(tmp_path) == ""


def test_a_log_gets_none_of_it(tmp_path):
    smallest = "import placeops.kernels.cpu.tuned.runtime.thread_pool as p; p.compile_worker()"
    with start(smallest, tmp_path, subprocess.PIPE) as process:
        assert process.communicate() == (b"", b"")
    assert list(tmp_path.rglob("*.nbc"))
