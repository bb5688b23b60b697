"""Runs jobs in this process."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from placeops.registry import get_op, reason_of
from placeops.registry.observers import observe

from .calls import load_call
from .files import MAX_FILE_BYTES
from .jobs import CALL, Job
from .report import Result
from .samples import Sample, build_sample
from .saved import SavedCase, load_case, save_case
from .shrink import shrink
from .trial import RECORDED, Fault, Oracle, Trial


def judge(job: Job, trial: Trial, oracle: Oracle) -> Result:
    try:
        if not trial.supports(oracle.sample):
            return Result(*job, "unsupported")
        return Result(*job, "passed", trial.run(oracle))
    except Fault as fault:
        return Result(
            *job, "failed", fault.worst.ratio if fault.worst else None, fault.check, str(fault)
        )


@dataclass
class Runner:
    place: str
    announce: Callable[[str], None] = lambda step: None
    calls: str | None = None
    """A file from `record`, whose calls are the cases."""
    _last: tuple[Job, Oracle] | None = field(default=None, init=False)

    def _oracle(self, job: Job) -> Oracle:
        """Variants of a case come one after another, and share it."""
        key = job._replace(variant="")
        if self._last is None or self._last[0] != key:
            self._last = key, self._new_oracle(job)
        return self._last[1]

    def _new_oracle(self, job: Job) -> Oracle:
        if self.calls is not None:
            return Oracle(
                load_call(self.calls, int(job.case.removeprefix(CALL)), job.seed), RECORDED
            )
        case = job.find_case()
        return Oracle(build_sample(get_op(job.op), case, job.dtype, job.seed), case.kind)

    def run(self, job: Job, path: str | None = None) -> Result:
        """Run a job on its case, or on the one saved at `path`."""
        trial = Trial(self.place, job.variant, self.announce)
        try:
            with observe(None):
                saved = None if path is None else load_case(path)
                oracle = Oracle(saved.sample, saved.kind) if saved else self._oracle(job)
                if oracle.kind != "invalid":
                    return judge(job, trial, oracle)
                trial.refuses(oracle.sample, job.find_case().error)
        except Fault as fault:
            return Result(*job, "failed", None, fault.check, str(fault))
        except Exception as error:  # in the op's own case, reference or hooks, or in a refusal
            return Result(*job, "failed", None, "exception", reason_of(error))
        return Result(*job, "passed")

    def save(self, job: Job, check: str | None, folder: str | os.PathLike[str]) -> str | None:
        """Save a failed job's input, shrunk while it fails `check`, if it has a valid one."""
        try:
            oracle, trial = self._oracle(job), Trial(self.place, job.variant)
            sample = oracle.sample.canonical()
        except Exception:  # reported already, as the job's failure
            return None
        if oracle.kind == "invalid":
            return None

        def still_fails(smaller: Sample) -> bool:
            try:
                return judge(job, trial, Oracle(smaller, oracle.kind)).check == check
            except Exception:  # the reference does not take it
                return False

        sample = sample if check is None else shrink(sample, still_fails)
        if (
            sum(x.nbytes for each in (sample, sample.origin) if each for x in each.inputs.values())
            > 0.99 * MAX_FILE_BYTES
        ):
            return None  # `replay` would refuse it
        return str(
            save_case(SavedCase(job.id, self.place, job.variant, oracle.kind, sample), folder)
        )

    def close(self) -> None:
        pass
