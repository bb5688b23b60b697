"""Judges one entry: many samples to a graph, and one at a time where that goes wrong."""

import contextlib
import logging
import random
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from placeops.registry import NotFoundError, PlaceopsError, reason_of
from placeops.registry.internal import PRECISIONS, Tolerance, observe

from ..live import Shadow
from ..reports.report import Result
from ..runners.jobs import Job
from ..runners.runner import Runner
from ..trials.fault import Fault
from ..trials.verdict import failure
from .reference import Reference, Results, run
from .suite import ENTRIES, samples_of, unseeded

_SAMPLES_PER_GRAPH = 24
_MOST_REFUSALS = 3
"""If an entry starts with this many refused samples, the rest are not tried."""
_TORCH_ALONE = {"backend": "aot_eager"}
_UNINITIALIZED = ("empty", "new_empty", "resize_")
_RANKINGS = ("argsort", "kthvalue", "mode", "sort", "topk")


class _Declarations(Shadow):
    """Also collects the errors that the called kernels declare."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Tolerance] = []

    def on_call(self, plan: Any, inputs: tuple[Any, ...], proceed: Callable[[], Any]) -> Any:
        if plan.kernel and plan.kernel.tolerance.is_lossy:
            self.found.append(plan.kernel.tolerance)
        return super().on_call(plan, inputs, proceed)

    def largest(self) -> tuple[float, float]:
        relative = (max(x.rtol or 0, PRECISIONS.get(x.precision or "", 0)) for x in self.found)
        return max(relative, default=0), max((x.atol or 0 for x in self.found), default=0)


def _ours(error: BaseException | None) -> PlaceopsError | None:
    """Our error, which torch may have wrapped."""
    while not (error is None or isinstance(error, PlaceopsError)):
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
    return error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torch logs what it cannot trace, and the report has that already."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


@dataclass
class EntryRunner(Runner):
    most_samples: int | None = None

    @property
    def _compiler(self) -> dict[str, Any]:
        return {"backend": "placeops", "options": {"place": self.place}}

    def run(self, job: Job, path: str | None = None) -> Result:
        """The result of the entry's worst sample."""
        results = list[Result]()
        with _quietly(), unseeded(), torch.random.fork_rng([]), observe(None):
            for result in self._results(job):
                results.append(result)
                is_lacking = [x.status for x in results] == ["unsupported"] * _MOST_REFUSALS
                if result.status == "failed" or is_lacking:
                    break
        order = ["passed", "skipped", "unsupported", "failed"]
        nothing = Result(*job, "skipped", message="it has no sample")
        return max(results, key=lambda x: (order.index(x.status), x.ratio or 0), default=nothing)

    def _results(self, job: Job) -> Iterator[Result]:
        op = ENTRIES[job.op].get_op()
        calls = samples_of(job.op, job.dtype, job.case == "backward", job.seed)
        if self.most_samples is not None and len(calls) > self.most_samples:
            calls = random.Random(job.seed).sample(calls, self.most_samples)
        for start in range(0, len(calls), _SAMPLES_PER_GRAPH):
            self.announce(f"the samples from {start}")
            references = []
            for call in calls[start : start + _SAMPLES_PER_GRAPH]:
                try:
                    references.append(Reference(op, call, job.dtype))
                except Exception:
                    yield Result(*job, "skipped", message="eager torch fails on a sample")
            yield from self._together(job, references) if references else ()

    def _together(self, job: Job, references: list[Reference]) -> Iterator[Result]:
        try:
            made = run(references[0].op, [x.call for x in references], self._compiler)
        except Exception as error:
            if len(references) == 1:
                yield self._excuse(job, references[0], error) or _failure(job, error, *references)
                return
            statuses = set()
            for result in (x for each in references for x in self._together(job, [each])):
                statuses.add(result.status)
                yield result
            if statuses == {"passed"}:
                yield _failure(job, error)
            return
        for reference, results in zip(references, made, strict=True):
            try:
                yield _judged(job, reference, results)
            except Fault as fault:
                yield self._excuse(job, reference, fault) or self._shadowed(job, reference, results)

    @staticmethod
    def _excuse(job: Job, reference: Reference, error: Exception) -> Result | None:
        """A refusal of ours, or a sample that goes wrong with torch's own back end too."""
        if isinstance(ours := _ours(error), NotFoundError):
            return Result(*job, "unsupported", message=str(ours).partition("\n")[0])
        if ours is not None:
            return None
        if _is_about_ties(job.op, reference, error):
            return Result(*job, "skipped", message="torch leaves the order of equal values open")
        try:
            _judged(job, reference, run(reference.op, [reference.call], _TORCH_ALONE)[0])
        except Exception as theirs:
            if (is_wrong := isinstance(error, Fault)) == isinstance(theirs, Fault):
                why = "gives other results than eager" if is_wrong else "cannot run it as one graph"
                return Result(*job, "skipped", message=f"torch's own aot_eager {why}")
        return None

    def _shadowed(self, job: Job, reference: Reference, results: Results) -> Result:
        """Judge again, with what the sample's kernels declare; or name a wrong one."""
        declarations, culprit = _Declarations(), ""
        try:
            with observe(declarations):
                run(reference.op, [reference.call], self._compiler)
        except Exception as error:
            declarations.found, culprit = [], f"\n  {reason_of(_ours(error) or error)}"
        try:
            return _judged(job, reference, results, *declarations.largest())
        except Fault as fault:
            result = _failure(job, fault, reference)
            return replace(result, message=result.message + culprit)


def _is_about_ties(entry: str, reference: Reference, error: Exception) -> bool:
    """Whether only positions differ, or the gradients that follow them, and the input has ties."""
    if not (entry in _RANKINGS and isinstance(error, Fault) and error.check != "shape"):
        return False
    x, are_values = reference.call.args[0], entry != "argsort" and "output 0" in str(error)
    return not are_values and len(x.unique()) < x.numel()


def _judged(job: Job, reference: Reference, results: Results, *declared: float) -> Result:
    reference.require_shapes(results)
    if reference.is_random or job.op.startswith(_UNINITIALIZED):
        kind = "random" if reference.is_random else "uninitialized"
        return Result(*job, "skipped", message=f"{kind} values, of the right shapes and dtypes")
    if not any(torch.is_tensor(x) for name, x in results.items() if name.startswith("output")):
        return Result(*job, "skipped", message="it returns no tensor")
    return Result(*job, "passed", reference.require_values(results, *declared))


def _failure(job: Job, error: Exception, reference: Reference | None = None) -> Result:
    if not isinstance(fault := error, Fault):
        fault = Fault("exception", reason_of(cause := _ours(error) or error))
        fault.__cause__ = cause
    result = failure(job, fault).result
    where = f"the sample ({reference.call})" if reference else "samples that each pass alone"
    return replace(result, message=f"{result.message}\n  for {where}")
