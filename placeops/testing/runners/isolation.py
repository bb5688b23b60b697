"""Runs a Runner in a child process, so that a kernel that crashes or hangs costs only its case.

The two exchange pickles over pipes. `children.py` starts the child.

No process library serves: multiprocessing's spawn, and pebble on top of it, run the user's script
again unless it has a `__main__` guard, and loky's pool has no timeout for a task and leaves a hung
worker behind when its parent is killed.
"""

import contextlib
import os
import pickle
import queue
import signal
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import IO, Any, Protocol

from placeops.registry import reason_of, require

from ..oracle.oracle import Oracle
from ..reports.report import Result
from ..trials.verdict import Verdict
from .jobs import Job
from .runner import Runner

HUNG = "no answer within"
_READY = b"placeops is ready\n"
"""The child's first line. What comes before it was printed at start-up."""
_START_SECONDS = 300


class Child(Protocol):
    """The part of `subprocess.Popen` that is used."""

    stdin: Any
    stdout: Any

    def kill(self) -> None: ...

    def wait(self) -> int: ...


class ChildLostError(Exception):
    """The child died or hung."""


def require_timeout(timeout: float) -> None:
    is_valid = isinstance(timeout, int | float) and timeout > 0
    require(is_valid, f"timeout must be above 0, got {timeout!r}.")


def _forward(stream: IO[bytes], messages: "queue.SimpleQueue[Any]") -> None:
    with stream, contextlib.suppress(Exception):  # its end, or a message cut short by a crash
        while stream.readline() not in (_READY, b""):
            pass
        while True:
            messages.put(pickle.load(stream))
    messages.put(None)


class RunnerHandle(ABC):
    """A Runner, wherever it is. A crash or a hang becomes its job's result."""

    @abstractmethod
    def call(self, method: str, job: Job, *arguments: Any) -> Any:
        """Calls a method of the Runner."""

    @abstractmethod
    def close(self) -> None: ...

    def run(self, job: Job, path: str | None = None) -> Result:
        try:
            result: Result = self.call("run", job, path)
        except ChildLostError as error:
            return Result(*job, "failed", None, "crash", str(error))
        return result

    def judge(self, job: Job, oracle: Oracle, advises: bool = True) -> Verdict:
        try:
            verdict: Verdict = self.call("judge", job, oracle, advises)
        except ChildLostError as error:
            return Verdict(Result(*job, "failed", None, "crash", str(error)))
        return verdict


class IsolatedRunner(RunnerHandle):
    """It starts a child at the first call, and after one is lost."""

    def __init__(
        self,
        start: Callable[[], Child],
        timeout: float,
        refusal: Callable[[str], Exception] = ChildLostError,
    ) -> None:
        """`refusal` makes the error for a child that cannot get ready."""
        self._start, self._refusal = start, refusal
        self._timeout = min(timeout, threading.TIMEOUT_MAX)
        self._child: Child | None = None

    def call(self, method: str, job: Job, *arguments: Any) -> Any:
        """What the method raises is a RuntimeError here."""
        request = pickle.dumps((method, (job, *arguments)), pickle.HIGHEST_PROTOCOL)
        if self._child is None:
            self._child, self._messages = self._start(), queue.SimpleQueue[Any]()
            ends = self._child.stdout, self._messages
            threading.Thread(target=_forward, args=ends, daemon=True).start()
            try:
                self._reply(_START_SECONDS)
            except (ChildLostError, RuntimeError) as error:
                self.close()
                raise self._refusal(str(error)) from None
        with contextlib.suppress(OSError):  # if it has died, the end of its output says so
            self._child.stdin.write(request)
            self._child.stdin.flush()
        return self._reply(self._timeout)

    def _reply(self, timeout: float) -> Any:
        step = ""
        while True:
            try:
                message = self._messages.get(timeout=timeout)
            except queue.Empty:
                self.close()
                raise ChildLostError(f"{step}{HUNG} {timeout:g} seconds") from None
            if message is None:
                assert self._child is not None
                status = self._child.wait()
                self.close()
                how = (
                    f"was killed ({signal.strsignal(-status)})"
                    if status < 0
                    else f"exited with status {status}"
                )
                raise ChildLostError(f"{step}the process {how}")
            kind, content = message
            if kind == "error":
                raise RuntimeError(content)
            if kind == "reply":
                return content
            step = content and f"{content}: "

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


def serve(make_runner: Callable[[], Runner], requests: IO[bytes], replies: IO[bytes]) -> None:
    """The child's side."""
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()

    def send(kind: str, content: Any) -> None:
        replies.write(pickle.dumps((kind, content), pickle.HIGHEST_PROTOCOL))
        replies.flush()

    def answer(work: Callable[[], Any]) -> None:
        try:
            reply = work()
            for stream in (sys.stdout, sys.stderr):  # since the child ends by a kill
                with contextlib.suppress(Exception):
                    stream.flush()
            send("reply", reply)
        except Exception as error:
            send("error", reason_of(error))

    runners: list[Runner] = []
    replies.write(b"\n" + _READY)
    answer(lambda: runners.append(make_runner()))
    for runner in runners:
        runner.announce = lambda step: send("step", step)
        while requests.peek(1):  # type: ignore[attr-defined]
            method, arguments = pickle.load(requests)
            answer(lambda: getattr(runner, method)(*arguments))  # noqa: B023
