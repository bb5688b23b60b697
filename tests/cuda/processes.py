"""Runs commands side by side until a deadline, and reports each one as it ends."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from typing import NamedTuple

OK, FAILED, TIMED_OUT, NOT_STARTED = "ok", "FAILED", "TIMED OUT", "NOT STARTED"


class Job(NamedTuple):
    part: str
    name: str
    command: list[str]
    is_large: bool = False
    """Does it need tens of gigabytes on the GPU?"""


class Outcome(NamedTuple):
    job: Job
    verdict: str
    seconds: float = 0
    output: str = ""


class _Running:
    def __init__(self, job, environment, *, live):
        self.job, self.start = job, time.monotonic()
        self.log = None if live else tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            job.command,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            env=os.environ | environment,
            process_group=0,  # so that a sanitizer's or a compiler's children end with it
        )

    def end(self):
        status, output = self.process.poll(), ""
        if status is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        if self.log:
            with self.log:
                self.log.seek(0)
                output = self.log.read().decode(errors="replace")
        if status and status < 0:
            output += f"Ended by signal {-status}.\n"
        verdict = TIMED_OUT if status is None else FAILED if status else OK
        return Outcome(self.job, verdict, time.monotonic() - self.start, output)


def run_jobs(jobs, *, workers, seconds, most_large=1, environment=None, live=False):
    """Yield each job's Outcome. A `live` job prints for itself; the others' output is collected."""
    deadline, waiting, running = time.monotonic() + seconds, list(jobs), []
    try:
        while (waiting or running) and time.monotonic() < deadline:
            for job in list(waiting):
                large = sum(each.job.is_large for each in running) + job.is_large
                if len(running) < workers and large <= most_large:
                    waiting.remove(job)
                    running.append(_Running(job, environment or {}, live=live))
            time.sleep(0.02)
            for each in [each for each in running if each.process.poll() is not None]:
                running.remove(each)
                yield each.end()
        while running:
            yield running.pop().end()
        yield from (Outcome(job, NOT_STARTED) for job in waiting)
    finally:
        for each in running:
            each.end()
