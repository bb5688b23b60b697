"""Runs a trial, and makes a report's result of what it finds."""

from dataclasses import replace
from typing import NamedTuple

from ..compare import Deviation
from ..oracle.oracle import Oracle
from ..reports.error_map import error_map
from ..reports.report import Result
from ..runners.jobs import Job
from .fault import Declined, Fault
from .trial import Trial


class Verdict(NamedTuple):
    result: Result
    worst: Deviation | None = None
    """The element that failed, if one did."""


def failure(job: Job, fault: Fault) -> Verdict:
    worst = fault.worst
    result = Result(*job, "failed", worst.ratio if worst else None, fault.check, str(fault))
    result.traceback = fault.traceback
    if worst is not None and worst.ratios is not None:
        result.shape, result.error_map = list(worst.ratios.shape), error_map(worst.ratios)
    return Verdict(result, worst and replace(worst, ratios=None))


def judge(job: Job, trial: Trial, oracle: Oracle) -> Verdict:
    try:
        return Verdict(Result(*job, "passed", trial.run(oracle)))
    except Declined as reason:
        return Verdict(Result(*job, "unsupported", message=str(reason)))
    except Fault as fault:
        return failure(job, fault)
