"""Shares a check's jobs among several runners."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any

from .jobs import Job
from .report import Result


def results_of(
    jobs: Sequence[Job], runners: Sequence[Any], run: Callable[[Any, Job], Result]
) -> Generator[Result, None, None]:
    """In the jobs' order. An op's jobs in one dtype stay with one runner, which compiles for them.

    Each runner gets a thread, so it must do its work in another process.
    """
    batches: queue.SimpleQueue[list[tuple[int, Job]]] = queue.SimpleQueue()
    for _, batch in itertools.groupby(enumerate(jobs), lambda pair: pair[1][:2]):
        batches.put(list(batch))
    done: queue.SimpleQueue[tuple[int, Result | BaseException]] = queue.SimpleQueue()
    stopped = threading.Event()

    def work(runner: Any) -> None:
        with contextlib.suppress(queue.Empty), contextlib.closing(runner):
            while True:
                for position, job in batches.get_nowait():
                    if stopped.is_set():
                        return
                    try:
                        done.put((position, run(runner, job)))
                    except BaseException as error:
                        done.put((position, error))
                        return

    for runner in runners:
        threading.Thread(target=work, args=(runner,), daemon=True).start()
    ready: dict[int, Result | BaseException] = {}
    try:
        for position in range(len(jobs)):
            while position not in ready:
                ready.update([done.get()])
            if isinstance(outcome := ready.pop(position), BaseException):
                raise outcome
            yield outcome
    finally:
        stopped.set()
