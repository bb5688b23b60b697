"""Runs a list of an op's jobs, and fills in the report."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from placeops.registry import get_op
from placeops.registry.internal import composite_of, kernels_of_device, variants

from ..cases.derived import gaps
from ..cases.resize import Resizer
from ..cases.saved import SavedCase, save_case
from ..cases.shrink import shrink, with_inputs
from ..files import MAX_FILE_BYTES
from ..model.diagnosis import add_verdict, rank_failures
from ..oracle.unfolding import kernels_for
from ..reports.report import Report, Result, extended, never_ran
from ..reports.termination import terminating_as_interrupt
from .isolation import RunnerHandle
from .jobs import CALL, WHOLE, Job, ModelScope, Scope, is_listed
from .parallel import results_of


class CheckInterrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM during a check. `report` has the results so far."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


@contextlib.contextmanager
def keeping(report: Report, runners: Sequence[RunnerHandle]) -> Iterator[None]:
    """A block that ends its runners, and whose report outlasts Ctrl-C and SIGTERM."""
    try:
        with terminating_as_interrupt():
            yield
    except KeyboardInterrupt:
        report.finished = False
        raise CheckInterrupted(report) from None
    finally:
        for runner in runners:
            runner.close()


def declarations(tolerance: object, deterministic: bool) -> str:
    """What a kernel declares, as the keywords that say it."""
    return ", ".join(filter(None, [str(tolerance), "" if deterministic else "deterministic=False"]))


@dataclass
class Sweep:
    report: Report
    scope: Scope
    known: Sequence[str] = ()
    """The patterns of the known failures."""
    shrinks: bool = True
    save_to: str | os.PathLike[str] | None = None
    _shrunk: set[tuple[str, ...]] = field(default_factory=set)

    def run(
        self,
        work: list[Job],
        runners: Sequence[RunnerHandle],
        progress: Callable[[list[Any]], Iterable[Any]],
        *,
        fail_fast: bool = False,
    ) -> bool:
        """Returns whether it went through all of the work."""
        report, order = self.report, {job: position for position, job in enumerate(work)}
        with keeping(report, runners):
            try:
                for done, result in enumerate(self._results(work, runners, progress), 1):
                    if result.status != "unsupported" or self.scope.is_reported(result.job):
                        report.results.append(result)
                    if fail_fast and result.status == "failed":
                        report.finished = done == len(work)
                        return False
            finally:
                report.results.sort(key=lambda result: order[result.job])
                report.declared = list(dict.fromkeys(self._declared()))
            if isinstance(self.scope, ModelScope):
                rank_failures(report, runners[0])
        for pattern in self.known:
            statuses = {each.status for each in report.results if is_listed(each.job, pattern)}
            if statuses - {"unsupported", "skipped"} == {"passed"}:
                report.fixed.append(pattern)
        return True

    def note_coverage(self) -> None:
        """After a run of all cases: names the kernels and the sizes that none reached."""
        report, results = self.report, self.report.results
        idle = (x for x in never_ran(results) if not any(is_listed(x, y) for y in self.known))
        report.never_ran = [x.id.removesuffix("/*") for x in idle]
        if self.scope.sizes == "quick":
            return
        ran = dict.fromkeys(x.job[:3] for x in results if x.ran)
        derived = [x for x in results if "+" in x.case and x.status != "skipped"]
        small = {x.job[:3] for x in derived} - {x.job[:3] for x in derived if x.ran}
        lines = [f"real sizes of {'/'.join(x)}: it supports none" for x in ran if x in small]
        sized = (x.job[:2] for x in results if "+" in x.case or not get_op(x.op).builtin)
        lines += [x for op, dtype in dict.fromkeys(sized) for x in gaps(get_op(op), dtype)]
        report.unchecked += dict.fromkeys(lines)

    def _declared(self) -> Iterator[str]:
        ran = (x.job[:3] for x in self.report.results if x.ran and x.case != WHOLE)
        device = self.scope.device
        has_errors = any(x.tolerance.is_lossy for x in kernels_of_device(device))
        for op, dtype, variant in dict.fromkeys(ran):
            if variant != "composite":
                kernels = (x for x in variants(get_op(op), device, dtype) if x.name == variant)
            elif has_errors and (composite := composite_of(get_op(op), dtype)):
                under = kernels_for(composite.needs(dtype, device), device)
                kernels = (x for x in under if x.tolerance.is_lossy)
            else:
                continue
            for kernel in kernels:
                if words := declarations(kernel.tolerance, kernel.deterministic or kernel.builtin):
                    name = kernel.op if variant == "composite" else op
                    yield f"{name}/{kernel.dtype}/{kernel.name}: {words}"

    def _results(
        self,
        work: list[Job],
        runners: Sequence[RunnerHandle],
        progress: Callable[[list[Any]], Iterable[Any]],
    ) -> Iterator[Result]:
        if len(runners) == 1:
            yield from (self._result(runners[0], job) for job in progress(work))
            return
        with contextlib.closing(results_of(work, runners, self._result)) as results:
            yield from (next(results) for _ in progress(work))

    def _result(self, runner: RunnerHandle, job: Job) -> Result:
        result = runner.run(job)
        if isinstance(self.scope, ModelScope) and job.case == WHOLE:
            add_verdict(self.report, runner, result)
        if result.status != "failed":
            return result
        if isinstance(self.scope, ModelScope) and job.case != WHOLE:
            node = self.scope.model.node(int(job.case.removeprefix(CALL)))
            result.message = extended(result.message, f" (in {node})")
        if any(is_listed(job, pattern) for pattern in self.known):
            return replace(result, status="known")
        # One fault fails at every length, and would shrink to the same input each time.
        kind = (*job[:3], result.check, job.case.partition("+")[0])
        if not self.shrinks or kind in self._shrunk:
            return result
        self._shrunk.add(kind)
        return self._with_smaller_input(runner, job, result)

    def _with_smaller_input(self, runner: RunnerHandle, job: Job, result: Result) -> Result:
        """Shrinks and saves a failed job's input, if it has a valid one."""
        try:
            oracle = runner.call("oracle", job)
            oracle = replace(oracle, sample=oracle.sample.canonical())
        except Exception:  # reported already, as the job's failure; or it is a whole model
            return result
        if oracle.kind == "invalid":
            return result
        shrunk, judge = (oracle, result), functools.partial(runner.judge, job, advises=False)
        if result.check != "crash" and (first := judge(oracle)).result.check == result.check:
            resizer = Resizer((oracle.sample.origin or oracle.sample).canonical())
            shrunk = shrink(oracle, first, judge, resizer, {})
        result, sample = with_inputs(result, oracle, shrunk), shrunk[0].sample
        size = sum(
            x.nbytes for each in (sample, sample.origin) if each for x in each.inputs.values()
        )
        if (
            self.save_to is not None and size <= 0.99 * MAX_FILE_BYTES
        ):  # or `replay` would refuse it
            case = SavedCase(
                job.id, self.report.place, job.variant, oracle.kind, sample, oracle.usual
            )
            result.saved = str(save_case(case, self.save_to))
        return result
