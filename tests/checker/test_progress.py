"""What a check shows while it runs, and what it leaves when it is terminated."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from placeops.cli import main
from placeops.testing import load_json
from placeops.testing.reports import progress
from placeops.testing.reports.progress import show_progress
from placeops.testing.reports.termination import Terminated, terminating_as_interrupt
from tests.support import ROOT

WORK = [SimpleNamespace(id=f"exp/case{k}") for k in range(5)]
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")


def test_a_pipe_gets_a_line_every_ten_seconds(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))
    for _ in show_progress(WORK):
        now += 6
    assert capsys.readouterr() == (
        "",
        "2 of 5 cases; now exp/case2\n4 of 5 cases; now exp/case4\n",
    )


@posix
def test_a_terminal_gets_a_bar_that_is_erased(monkeypatch):
    reader, writer = os.openpty()
    work = [*WORK, SimpleNamespace(id="\x1b[2J\n" + "long" * 50)]
    with open(reader, "rb", 0) as screen, open(writer, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        before = threading.active_count(), sys.stdout, sys.stderr
        for _ in show_progress(work):
            assert (threading.active_count(), sys.stdout, sys.stderr) == before
        print("end", end="", file=terminal, flush=True)
        shown = b""
        while not shown.endswith(b"end"):
            shown += screen.read(4096)
    *lines, blank = shown.decode().split("\r")[1:-1]
    assert lines[3].startswith("[##########----------] 3 of 6 cases; now exp/case3")
    assert all(len(line) == 79 and line.isprintable() for line in lines)
    assert blank == " " * 79


def test_no_stderr_is_no_error(monkeypatch):
    monkeypatch.setattr(
        progress, "time", SimpleNamespace(monotonic=itertools.count(0, 20).__next__)
    )
    monkeypatch.setattr(sys, "stderr", None)
    assert list(show_progress(WORK)) == WORK


def test_sigterm_is_raised_once_and_the_handler_is_restored():
    with terminating_as_interrupt() as termination:
        with pytest.raises(Terminated):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    assert termination.came
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_another_handler_and_another_thread_are_left_alone():
    def handler_inside():
        with terminating_as_interrupt():
            return signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor() as pool:
        assert pool.submit(handler_inside).result() == signal.SIG_DFL
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        assert handler_inside() == signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_dies_of_sigterm():
    with terminating_as_interrupt():
        if not (child := os.fork()):
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM


@posix
@pytest.mark.thorough
@pytest.mark.parametrize("options", [[], ["--in-process"]])
def test_the_report_survives_sigterm(tmp_path, options):
    (tmp_path / "stuck.py").write_text(
        "import sys, time, placeops\n"
        "@placeops.register_kernel('exp', device='cpu', dtypes=['float32'], name='stuck')\n"
        "def kernel(ctx, x):\n"
        "    print('stuck', file=sys.stderr, flush=True)\n"
        "    time.sleep(60)\n"
    )
    cases = ["abs/float32/reference/odd", "exp/float32/stuck/odd"]
    options = [*options, "--import", "stuck.py", "--quick", "--json", "r.json", "--case", *cases]
    with subprocess.Popen(
        [sys.executable, "-m", "placeops", "check", "--place", "cpu", *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert "stuck\n" in iter(process.stderr.readline, "")
        process.terminate()
        out, err = process.communicate(timeout=30)
    assert (process.returncode, err) == (143, "placeops: terminated\n")
    assert "stopped early; 1 passed, 0 failed" in out
    (report,) = load_json(tmp_path / "r.json")
    assert (report.finished, report.checked_something) == (False, True)


def test_a_piped_table_breaks_no_word(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "20")
    assert (
        main(
            ["check", "--place", "cpu", "--case", "abs/*/reference/odd", "--quick", "--in-process"]
        )
        == 0
    )
    assert "worst error / limit" in capsys.readouterr().out
