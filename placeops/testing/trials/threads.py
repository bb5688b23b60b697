"""Runs two calls at once, so that they meet in whatever memory they share."""

import _thread
import contextlib
import contextvars
import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_LIBRARIES = sys.stdlib_module_names | {"placeops", "numpy", "numba"}
_MAX_STEPS, _MAX_STALLS = 500, 5
_STALLED_SECONDS, _STEP_SECONDS, _START_SECONDS, _IDLE_SECONDS = 0.001, 0.025, 1, 5

_idle: list[SimpleQueue[Callable[[], None]]] = []
"""The queues of waiting workers, which are kept since cuBLAS and OpenMP set up each new thread."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _serve(work: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            work.get(timeout=_IDLE_SECONDS)()
        except Empty:
            with contextlib.suppress(ValueError):  # it was taken just now
                return _idle.remove(work)


def _worker() -> SimpleQueue[Callable[[], None]]:
    try:
        return _idle.pop()
    except IndexError:
        work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        # Freeing a threading.Thread runs Python code, in which a Ctrl-C would be lost.
        _thread.start_new_thread(_serve, (work,))
        return work


def _is_stepped(frame: FrameType) -> bool:
    """Is this the user's code? The built-in kernels and their drivers run at full speed."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in _LIBRARIES or package.startswith("namedtuple_"):
        return False
    while frame.f_back is not None:
        frame = frame.f_back
        if (module := str(frame.f_globals.get("__name__"))).startswith("placeops."):
            return not module.startswith("placeops.kernels.")
    return True


class _Lockstep:
    """A barrier for two threads, at each line and each call of the kernel's Python code.

    Left alone, one thread would finish a short kernel before the other got the GIL. With the
    barrier, both have written their scratch before either reads it.
    """

    def __init__(self) -> None:
        self._arrivals: list[SimpleQueue[None]] = [SimpleQueue(), SimpleQueue()]
        self._steps, self._stalled_at, self._stalls = [0, 0], [-1, -1], 0
        self._is_over = False

    def meet(self, side: int, seconds: float) -> None:
        """Waits for the other thread, but not for long: it may be blocked on this one's lock."""
        steps, other = self._steps, 1 - side
        steps[side] += 1
        self._arrivals[side].put(None)
        while steps[other] < steps[side] and not self._is_over:
            is_stalled = self._stalled_at[other] == steps[other]
            try:
                self._arrivals[other].get(timeout=_STALLED_SECONDS if is_stalled else seconds)
            except Empty:
                self._stalled_at[other] = steps[other]
                self._stalls += not is_stalled
                break
        if steps[side] >= _MAX_STEPS or self._stalls >= _MAX_STALLS:
            self._end(side)

    def run(self, side: int, call: Callable[[], T]) -> T:
        def step(frame: FrameType, event: str, argument: Any) -> Any:
            if self._is_over or not (frame.f_trace or (event == "call" and _is_stepped(frame))):
                return None
            if event in ("line", "c_call"):
                self.meet(side, _STEP_SECONDS)
            return step

        sys.settrace(step)
        sys.setprofile(step)
        try:
            return call()
        finally:
            sys.setprofile(None)
            sys.settrace(None)
            self._end(side)

    def _end(self, side: int) -> None:
        self._is_over = True
        self._arrivals[side].put(None)


def run_together(calls: Sequence[Callable[[], T]], seconds: float) -> list[list[T]]:
    """Each of two calls' results: one in lockstep, and more at full speed until `seconds` are up.

    It is at full speed that native code overlaps. An exception of either call is raised here.
    """
    lockstep, results = _Lockstep(), [list[T](), list[T]()]
    ended: SimpleQueue[BaseException | None] = SimpleQueue()

    def run(side: int, work: SimpleQueue[Callable[[], None]]) -> None:
        error = None
        try:
            lockstep.meet(side, _START_SECONDS)
            deadline = time.perf_counter() + seconds
            results[side].append(lockstep.run(side, calls[side]))
            while time.perf_counter() < deadline:
                results[side].append(calls[side]())
        except BaseException as raised:
            error = raised
        _idle.append(work)
        ended.put(error)

    for side, work in enumerate([_worker(), _worker()]):
        work.put(functools.partial(contextvars.copy_context().run, run, side, work))
    for error in [ended.get(), ended.get()]:
        if error is not None:
            raise error
    return results
