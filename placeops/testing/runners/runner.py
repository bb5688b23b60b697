"""Runs jobs in this process."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from placeops.registry import get_op, reason_of
from placeops.registry.internal import observe

from ..calls import load_call
from ..cases import huge
from ..cases.derived import Skipped, derived_cases
from ..cases.model_calls import ModelCalls
from ..cases.saved import SavedCase, load_case, save_case
from ..cases.shrink import shrink
from ..files import MAX_FILE_BYTES
from ..live import DivergenceError, shadow
from ..reports.report import Result
from ..samples import Sample, build_sample
from ..trials.fault import Fault
from ..trials.trial import RECORDED, Oracle, Trial
from ..trials.whole_model import run_whole_model
from .jobs import CALL, WHOLE, Job


def _failure(job: Job, fault: Fault) -> Result:
    ratio = fault.worst.ratio if fault.worst else None
    return Result(*job, "failed", ratio, fault.check, str(fault))


def judge(job: Job, trial: Trial, oracle: Oracle) -> Result:
    try:
        if not trial.supports(oracle.sample):
            return Result(*job, "unsupported")
        return Result(*job, "passed", trial.run(oracle))
    except Fault as fault:
        return _failure(job, fault)


def _culprit(sample: Sample, place: str) -> str:
    """A sentence that names the first wrong op in a composite, or an empty string."""
    try:
        with shadow() as watcher:
            sample.run(place=place, variant="composite")
    except DivergenceError as error:
        name = error.sample.op.name
    except Exception:
        name = watcher.raised_in or sample.op.name
    else:
        return ""
    return "" if name == sample.op.name else f". The first of its ops to go wrong is {name}"


@dataclass
class Runner:
    place: str
    announce: Callable[[str], None] = lambda step: None
    calls: str | ModelCalls | None = None
    """A file from `record`, or a model, whose calls are the cases."""
    _last: tuple[Job, Oracle] | None = field(default=None, init=False)

    def _oracle(self, job: Job) -> Oracle:
        """The oracle for a job's case. The last is kept, since a case's variants run in a row."""
        key = job._replace(variant="")
        if self._last is None or self._last[0] != key:
            self._last = None  # or two large cases would be held at once
            self._last = key, self._new_oracle(job)
        return self._last[1]

    def _new_oracle(self, job: Job) -> Oracle:
        if isinstance(self.calls, ModelCalls):
            number = int(job.case.removeprefix(CALL))
            kind = RECORDED if self.calls.is_first_of_its_kind(number) else "derived"
            return Oracle(self.calls.sample(number), kind)
        if self.calls is not None:
            return Oracle(
                load_call(self.calls, int(job.case.removeprefix(CALL)), job.seed), RECORDED
            )
        op = get_op(job.op)
        if "+" in job.case and (derived := derived_cases(op, job.dtype).get(job.case)):
            return derived.oracle(op, job.dtype, job.case, job.seed)
        case = job.find_case()
        return Oracle(build_sample(op, case, job.dtype, job.seed), case.kind)

    def run(self, job: Job, path: str | None = None) -> Result:
        """Run a job on its case, or on the one saved at `path`."""
        trial = Trial(self.place, job.variant, self.announce)
        try:
            with observe(None):
                if job.case == WHOLE and isinstance(self.calls, ModelCalls):
                    return Result(*job, "passed", run_whole_model(self.calls, self.announce))
                if path is None and job.case.startswith(huge.PREFIX):
                    call = get_op(job.op), job.dtype, job.case, job.seed
                    ratio = huge.run_huge(*call, self.place, job.variant)
                    return Result(*job, "unsupported" if ratio is None else "passed", ratio)
                saved = None if path is None else load_case(path)
                oracle = Oracle(saved.sample, saved.kind) if saved else self._oracle(job)
                if oracle.kind != "invalid":
                    result = judge(job, trial, oracle)
                    if result.status == "failed" and job.variant == "composite":
                        result.message += _culprit(oracle.sample, self.place)
                    return result
                trial.refuses(oracle.sample, job.find_case().error)
        except Skipped as reason:
            return Result(*job, "skipped", message=str(reason))
        except Fault as fault:
            return _failure(job, fault)
        except Exception as error:  # in the op's own case, reference or hooks, or in a refusal
            return Result(*job, "failed", None, "exception", reason_of(error))
        return Result(*job, "passed")

    def save(self, job: Job, check: str | None, folder: str | os.PathLike[str]) -> str | None:
        """Save a failed job's input, shrunk while it fails `check`, if it has a valid one."""
        try:
            oracle, trial = self._oracle(job), Trial(self.place, job.variant)
            sample = oracle.sample.canonical()
        except Exception:  # reported already, as the job's failure; or it is a whole model
            return None
        if oracle.kind == "invalid":
            return None

        def still_fails(smaller: Sample) -> bool:
            return judge(job, trial, Oracle(smaller, oracle.kind)).check == check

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
