"""Shares a check's jobs among several runners."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any

from ..reports.report import Result
from .jobs import Job


def results_of(
    jobs: Sequence[Job], runners: Sequence[Any], run: Callable[[Any, Job], Result]
) -> Generator[Result, None, None]:
    """Yields results as they come.

    One runner takes all of an op's jobs in a dtype, to compile once.

    Each runner gets a thread, so it must do its work in another process.
    """
    batches: queue.SimpleQueue[list[Job]] = queue.SimpleQueue()
    for _, batch in itertools.groupby(jobs, lambda job: job[:2]):
        batches.put(list(batch))
    done: queue.SimpleQueue[Result | BaseException] = queue.SimpleQueue()
    stopped = threading.Event()

    def work(runner: Any) -> None:
        with contextlib.suppress(queue.Empty), contextlib.closing(runner):
            while True:
                for job in batches.get_nowait():
                    if stopped.is_set():
                        return
                    try:
                        done.put(run(runner, job))
                    except BaseException as error:
                        done.put(error)
                        return

    threads = [threading.Thread(target=work, args=(each,), daemon=True) for each in runners]
    for thread in threads:
        thread.start()
    try:
        for left in reversed(range(len(jobs))):
            if isinstance(outcome := done.get(), BaseException):
                raise outcome
            for thread in () if left else threads:  # so that the caller may use the runners again
                thread.join()
            yield outcome
    finally:
        stopped.set()
