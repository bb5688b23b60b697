"""Runs jobs in this process."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from placeops.registry import get_backend, get_op, listed, reason_of
from placeops.registry.internal import cached_property, observe, parse_place, unstored

from ..calls import load_call
from ..cases import huge
from ..cases.derived import Skipped, derived_cases
from ..cases.saved import load_case
from ..live import DivergenceError, shadow
from ..model.calls import ModelCalls
from ..model.trial import ModelTrial
from ..oracle.ambiguity import HARD_KINDS
from ..oracle.oracle import DERIVED, RECORDED, Oracle
from ..reports.report import Result, extended
from ..samples import Sample, build_sample, call_of
from ..trials.fault import Fault
from ..trials.kernel import KernelTrial
from ..trials.trial import Trial
from ..trials.verdict import Verdict, failure, judge
from .jobs import CALL, WHOLE, Job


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

    def oracle(self, job: Job) -> Oracle:
        """The oracle for a job's case. The last is kept, since a case's variants run in a row."""
        key = job._replace(variant="")
        if self._last is None or self._last[0] != key:
            self._last = None  # or two large cases would be held at once
            self._last = key, self._as_stored(self._new_oracle(job))
        return self._last[1]

    def _as_stored(self, oracle: Oracle) -> Oracle:
        """The oracle for the call as the device gets it. An invalid call never gets that far."""
        device = parse_place(self.place).device
        if oracle.kind == "invalid" or get_backend(device).dtypes is None:
            return oracle
        sample = oracle.sample.as_stored(device)
        if absent := unstored(call_of(sample), device):
            raise Skipped(f"{device} stores no {listed(absent)}")
        return oracle if sample is oracle.sample else replace(oracle, sample=sample)

    def _new_oracle(self, job: Job) -> Oracle:
        if isinstance(self.calls, ModelCalls):
            number = int(job.case.removeprefix(CALL))
            kind = RECORDED if self.calls.is_first_of_its_kind(number) else DERIVED
            return Oracle(self.calls.sample(number), kind)
        if self.calls is not None:
            return Oracle(
                load_call(self.calls, int(job.case.removeprefix(CALL)), job.seed), RECORDED
            )
        op = get_op(job.op)
        is_derived = "+" in job.case or ":" in job.case
        if is_derived and (derived := derived_cases(op, job.dtype).get(job.case)):
            return derived.oracle(op, job.dtype, job.case, job.seed)
        case = job.find_case()
        return Oracle(build_sample(op, case, job.dtype, job.seed), case.kind)

    def trial(self, job: Job) -> Trial:
        return KernelTrial(self.place, job.variant, self.announce)

    @cached_property
    def _model_trial(self) -> ModelTrial:
        assert isinstance(self.calls, ModelCalls)
        self._last = None
        return ModelTrial(self.calls, lambda step: self.announce(step))

    def ask_model(self, job: Job, method: str, *arguments: Any) -> Any:
        """Calls a method of the whole model's trial. None stands for an exception."""
        with contextlib.suppress(Exception), observe(None):
            return getattr(self._model_trial, method)(*arguments)
        return None

    def run(self, job: Job, path: str | None = None) -> Result:
        """Run a job on its case, or on the one saved at `path`."""
        try:
            with observe(None):
                if job.case == WHOLE and isinstance(self.calls, ModelCalls):
                    return Result(*job, "passed", self._model_trial.run())
                if path is None and job.case.startswith(huge.PREFIX):
                    call = get_op(job.op), job.dtype, job.case, job.seed
                    ratio = huge.run_huge(*call, self.place, job.variant)
                    return Result(*job, "unsupported" if ratio is None else "passed", ratio)
                saved = None if path is None else load_case(path)
                oracle = (
                    self._as_stored(Oracle(saved.sample, saved.kind, saved.usual))
                    if saved
                    else self.oracle(job)
                )
                if oracle.kind != "invalid":
                    result = self.judge(job, oracle).result
                    if result.status == "failed" and job.variant == "composite":
                        result.message = extended(
                            result.message, _culprit(oracle.sample, self.place)
                        )
                    return result
                KernelTrial(self.place, job.variant).refuses(oracle.sample, job.find_case().error)
        except Skipped as reason:
            return Result(*job, "skipped", message=str(reason))
        except Fault as fault:
            return failure(job, fault).result
        except Exception as error:  # in the op's own case, or in a refusal
            return _exception(job, error).result
        return Result(*job, "passed")

    def judge(self, job: Job, oracle: Oracle, advises: bool = True) -> Verdict:
        """Run a job's kernel on this call."""
        try:
            trial = self.trial(job)
            trial.advises = advises
            # Hard values make a sound kernel warn, and a test's filter would make that an error.
            with observe(None), np.errstate(all="ignore" if oracle.kind in HARD_KINDS else None):
                return judge(job, trial, oracle)
        except Exception as error:  # in the op's own reference or hooks
            return _exception(job, error)

    def close(self) -> None:
        pass


def _exception(job: Job, error: Exception) -> Verdict:
    fault = Fault("exception", reason_of(error))
    fault.__cause__ = error
    return failure(job, fault)
