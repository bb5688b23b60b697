"""A place's cases as pytest parameters."""

import unittest
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from placeops.registry import Place, require
from placeops.registry.internal import parse_place

from .check import PathLike
from .files import read_known_failures
from .reports.report import never_ran
from .runners.jobs import Job, Scope, is_listed
from .runners.runner import Runner


@dataclass(frozen=True)
class PytestCase:
    """One kernel on one case. `check()` raises AssertionError if it fails."""

    runner: Runner
    job: Job
    others: Sequence[Job] = ()
    """In a kernel's first case and its first derived one, its jobs. It may not decline all."""

    def check(self) -> None:
        __tracebackhide__ = True
        result = self.runner.run(self.job)
        if result.status == "unsupported":
            results = [result]
            for job in self.others:
                results.append(self.runner.run(job))
                if results[-1].ran and ("+" in job.case or "+" not in self.job.case):
                    break
            else:
                for idle in never_ran(results) if self.others else ():
                    raise AssertionError(f"{idle.id}: the kernel supports no case, so it never ran")
            raise unittest.SkipTest("the kernel does not support this case")
        if result.status == "skipped":
            raise unittest.SkipTest(result.message)
        if result.status == "failed":
            raise AssertionError(str(result))


def pytest_cases(
    place: str | Place,
    ops: Sequence[str] | None = None,
    dtypes: Sequence[Any] | None = None,
    *,
    known_failures: PathLike | None = None,
    quick: bool = False,
) -> list[Any]:
    """Parameters for a test that calls `case.check()`. A known failure is an expected one."""
    import pytest

    runner, known = Runner(str(parse_place(place))), read_known_failures(known_failures)
    jobs = Scope(place, ops, dtypes, sizes="quick" if quick else "real").jobs()
    require(jobs, f"{place} has no kernel to check.")

    def marks(job: Job) -> list[Any]:
        # Only an exact id promises that this very case fails.
        listed = (pattern for pattern in known if is_listed(job, pattern))
        return [
            pytest.mark.xfail(reason=f"listed as {each}", strict=each == job.id) for each in listed
        ]

    by_kernel: dict[Any, list[Job]] = {}
    for job in jobs:
        by_kernel.setdefault(job[:3], []).append(job)
    others = {
        first: own
        for own in by_kernel.values()
        for first in (own[0], *[job for job in own if "+" in job.case][:1])
    }
    cases = (PytestCase(runner, job, others.get(job, ())) for job in jobs)
    return [pytest.param(case, id=case.job.id, marks=marks(case.job)) for case in cases]
