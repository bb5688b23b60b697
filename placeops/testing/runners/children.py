"""The two ways to start a child process, and what stands in where neither will do.

A back end is found by its name, so its child starts afresh: OpenCL and CUDA do not survive a fork.
A function may be a closure over any state, which only a fork keeps as it is.
"""

import contextlib
import contextvars
import faulthandler
import io
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from placeops.registry import BackendUnavailableError, get_backend, require
from placeops.registry.internal import open_place, parse_place

from .imports import import_modules
from .isolation import HUNG, Child, IsolatedRunner, RunnerHandle, serve
from .jobs import Job
from .runner import Runner

_IGNORE_SIGNALS = """
import signal  # first: it is the parent that ends the run
signal.signal(signal.SIGINT, signal.SIG_IGN); signal.signal(signal.SIGTERM, signal.SIG_IGN)
"""
_CHILD = f"""{_IGNORE_SIGNALS}
import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer)
from {__name__} import serve_place; serve_place()
"""
_WATCHER = f"""{_IGNORE_SIGNALS}
import sys, threading
def say(problem): print(f"placeops: {{step}} [crash] {{problem}}", file=sys.stderr, flush=True)
step = timer = None
for line in sys.stdin:
    timer and timer.cancel()
    if step := line.strip():
        timer = threading.Timer(float(sys.argv[1]), say, [f"{HUNG} {{sys.argv[1]}} seconds"])
        timer.daemon = True
        timer.start()
step and say("the process died")
"""
_RUNTIMES = {
    "a GPU's driver": "/dev/(nvidia|kfd|dri/)",
    "OpenCL": "libOpenCL",
    "JAX": "/jaxlib/",
    "Numba's OpenMP": "/omppool",
}
"""What does not survive a fork, and how it shows among a process's mappings."""


class _Log(io.FileIO):
    """Standard error. A kernel that prints is not at fault if nobody reads that any more."""

    def write(self, data: Any) -> int:
        with contextlib.suppress(BrokenPipeError):
            return super().write(data)
        return len(data)


def _settings_of(place: str) -> dict[str, str]:
    return get_backend(parse_place(place).device).child_environment()


def spawned(
    place: str, imports: Sequence[str], timeout: float, kind: Callable[[str], Runner], jobs: int
) -> IsolatedRunner:
    """A runner for a place, in a new process that knows only entry points and `imports`."""
    # BLAS's threads spin while they wait, and would take the cores of the other children.
    defaults = {"OPENBLAS_NUM_THREADS": "1"} if jobs > 1 else {}

    def start() -> Child:
        command, pipe = [sys.executable, "-c", _CHILD], subprocess.PIPE
        settings = _settings_of(place)
        environment = defaults | os.environ | settings
        child: Child = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
        with contextlib.suppress(OSError):  # if it has died, the end of its output says so
            task = place, list(imports), settings, pickle.dumps(kind)
            for part in (list(map(str, sys.path)), task):
                pickle.dump(part, child.stdin)
            child.stdin.flush()
        return child

    def refusal(problem: str) -> Exception:
        return BackendUnavailableError(
            f"a new process cannot use {place}; import what registers it.\n{problem}"
        )

    return IsolatedRunner(start, timeout, refusal)


def serve_place() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a kernel prints must not reach the parent as a reply
    log = _Log(2, "w", closefd=False)
    sys.stdout = sys.stderr = io.TextIOWrapper(log, errors="backslashreplace", line_buffering=True)
    place, imports, settings, kind = pickle.load(sys.stdin.buffer)

    def make_runner() -> Runner:
        import_modules(imports)
        open_place(parse_place(place))
        found = _settings_of(place)
        require(found == settings, f"The imports left it with {found}, and not {settings}.")
        runner: Runner = pickle.loads(kind)(place)
        return runner

    serve(make_runner, sys.stdin.buffer, replies)


def why_not_fork() -> str | None:
    """Why a forked child could not run what this process can, if so."""
    if sys.platform != "linux":
        return "only Linux forks safely"
    torch = sys.modules.get("torch")
    if torch and torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    mappings = Path("/proc/self/maps").read_text(errors="replace")
    return next(
        (f"{x} is loaded" for x, sign in _RUNTIMES.items() if re.search(sign, mappings)), None
    )


class _Forked:
    def __init__(self, runner: Runner) -> None:
        (requests, stdin), (stdout, replies) = os.pipe(), os.pipe()
        for stream in (sys.stdout, sys.stderr):  # or both processes would write what they hold
            with contextlib.suppress(Exception):
                stream.flush()
        with warnings.catch_warnings(action="ignore"):  # of threads, which the child never meets
            self._pid, self._status = os.fork(), list[int]()
        if not self._pid:
            try:
                os.close(stdin)
                os.close(stdout)
                self._serve(runner, requests, replies)
            finally:
                os._exit(1)
        os.close(requests)
        os.close(replies)
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")

    @staticmethod
    def _serve(runner: Runner, requests: int, replies: int) -> None:
        import resource

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        # Shrinking a crash repeats it many times.
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

        def prepared() -> Runner:
            if torch := sys.modules.get("torch"):  # which sets up a new thread only at some ops
                torch.get_num_threads()
            return runner

        # In a new thread, since OpenMP would wait for the workers that this one had.
        ends = prepared, os.fdopen(requests, "rb"), os.fdopen(replies, "wb")
        thread = threading.Thread(target=contextvars.copy_context().run, args=(serve, *ends))
        thread.start()
        thread.join()

    def kill(self) -> None:
        if not self._status:
            os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> int:
        if not self._status:
            self._status.append(os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1]))
        return self._status[0]


def forked(runner: Runner, timeout: float) -> IsolatedRunner:
    """The runner as it is now, in a copy of this process."""
    return IsolatedRunner(lambda: _Forked(runner), timeout)


class LocalRunner(RunnerHandle):
    """Runs in this process. If that dies or hangs, another one names the case on standard error."""

    def __init__(self, runner: Runner, timeout: float | None = None) -> None:
        """With no `timeout`, nothing watches."""
        self._runner, self._timeout = runner, timeout
        self._watcher: Any = None

    def _tell(self, step: str) -> None:
        if self._timeout is None:
            return
        if self._watcher is None:
            seconds = f"{min(self._timeout, threading.TIMEOUT_MAX / 2):g}"
            command = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _WATCHER, seconds]
            self._watcher = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
        with contextlib.suppress(OSError):
            self._watcher.stdin.write(f"{' '.join(step.split())}\n".encode(errors="replace"))

    def call(self, method: str, job: Job, *arguments: Any) -> Any:
        case = f"{job.id} on {arguments[0]}" if self._timeout and method == "judge" else job.id
        self._runner.announce = lambda step: self._tell(f"{case} {step}")
        try:
            self._tell(case)
            return getattr(self._runner, method)(job, *arguments)
        finally:
            self._tell("")

    def close(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            with watcher:
                watcher.kill()
