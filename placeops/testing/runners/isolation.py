"""Runs jobs in a child process, so that a kernel that crashes or hangs costs only its own case.

The two speak JSON lines over the child's standard input and output. It is started afresh, not
forked, since OpenCL and CUDA do not survive a fork.

No process library serves: multiprocessing's spawn, and pebble on top of it, run the user's script
again unless it has a `__main__` guard, and loky's pool has no timeout for a task and leaves a hung
worker behind when its parent is killed.
"""

import contextlib
import io
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from placeops.registry import BackendUnavailableError, PlaceopsError
from placeops.registry.internal import open_place, parse_place

from ..cases.model_calls import ModelCalls
from ..reports.report import Result
from .imports import import_modules
from .jobs import Job
from .runner import Runner

_START_SECONDS = 300
_CHILD = f"""
import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)  # first: the parent ends the run
import json, sys; sys.path[:] = json.loads(input())
from {__name__} import serve; serve()
"""


class _ChildLostError(Exception):
    pass


def _forward(lines: IO[str], messages: "queue.SimpleQueue[Any]") -> None:
    with lines:
        for line in lines:
            with contextlib.suppress(ValueError):  # printed at start-up, or cut short by a crash
                messages.put(json.loads(line)["placeops"])
    messages.put(None)


class IsolatedRunner:
    def __init__(
        self,
        place: str,
        imports: Sequence[str],
        timeout: float,
        calls: str | ModelCalls | None,
        jobs: int,
    ) -> None:
        # BLAS's threads spin while they wait, and would take the cores of the other children.
        self._defaults = {"OPENBLAS_NUM_THREADS": "1"} if jobs > 1 else {}
        self.place, self.imports, self.timeout, self.calls = place, list(imports), timeout, calls
        self._child: Any = None

    def _start(self) -> None:
        command = [sys.executable, "-c", _CHILD]
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self._defaults | dict(os.environ),
        )
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(
            target=_forward, args=(self._child.stdout, self._messages), daemon=True
        ).start()
        self._child.stdin.write(json.dumps(list(map(str, sys.path))) + "\n")
        try:
            with tempfile.TemporaryDirectory() as folder:
                calls: Any = self.calls
                calls = calls.save_inputs(Path(folder)) if isinstance(calls, ModelCalls) else calls
                problem = self._ask([self.place, self.imports, calls], _START_SECONDS)
        except _ChildLostError as error:
            problem = str(error)
        if problem:
            self.close()
            raise BackendUnavailableError(
                f"a new process cannot use {self.place}; import what registers it.\n{problem}"
            )

    def _ask(self, request: Any, timeout: float) -> Any:
        with contextlib.suppress(OSError):  # if it has died, the end of its output says so
            self._child.stdin.write(json.dumps(request) + "\n")
            self._child.stdin.flush()
        step = ""
        while True:
            try:
                message = self._messages.get(timeout=timeout)
            except queue.Empty:
                self.close()
                raise _ChildLostError(f"{step}no answer within {timeout:g} seconds") from None
            if message is None:
                status = self._child.wait()
                self.close()
                how = (
                    f"was killed ({signal.strsignal(-status)})"
                    if status < 0
                    else f"exited with status {status}"
                )
                raise _ChildLostError(f"{step}the process {how}")
            if "step" not in message:
                return message["reply"]
            step = message["step"] and f"{message['step']}: "

    def _call(self, *request: Any) -> Any:
        if self._child is None:
            self._start()
        return self._ask(request, self.timeout)

    def run(self, job: Job, path: str | None = None) -> Result:
        try:
            result = Result(**self._call("run", job, path))
        except _ChildLostError as error:
            return Result(*job, "failed", None, "crash", str(error))
        return result

    def save(self, job: Job, check: str | None, folder: str | os.PathLike[str]) -> str | None:
        if check != "crash":
            with contextlib.suppress(_ChildLostError):
                saved: str | None = self._call("save", job, check, os.fspath(folder))
                return saved
        # As it is, which runs no kernel of theirs.
        return Runner(self.place, calls=self.calls).save(job, None, folder)

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            child.wait()
            with contextlib.suppress(OSError):
                child.stdin.close()


def _exit_with(parent: int) -> None:
    """Exits when the parent does, since a parent that is killed cannot end a hung kernel."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


class _Log(io.FileIO):
    """Standard error. A kernel that prints is not at fault if nobody reads that any more."""

    def write(self, data: Any) -> int:
        with contextlib.suppress(BrokenPipeError):
            return super().write(data)
        return len(data)


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a kernel prints must not reach the parent as a reply
    log = _Log(2, "w", closefd=False)
    sys.stdout = sys.stderr = io.TextIOWrapper(log, errors="backslashreplace", line_buffering=True)
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()

    def send(**message: Any) -> None:
        print("\n" + json.dumps({"placeops": message}), file=replies, flush=True)

    place, imports, calls = json.loads(input())
    try:
        import_modules(imports)
        open_place(parse_place(place))
        calls = ModelCalls.from_files(*calls) if isinstance(calls, list) else calls
    except PlaceopsError as error:
        send(reply=str(error))
        return
    send(reply=None)
    runner = Runner(place, lambda step: send(step=step), calls)
    for line in sys.stdin:
        action, fields, *rest = json.loads(line)
        send(
            reply=asdict(runner.run(Job(*fields), *rest))
            if action == "run"
            else runner.save(Job(*fields), *rest)
        )
