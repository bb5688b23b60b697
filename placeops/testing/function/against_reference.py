"""Checks a function on one example and on all that is derived from it, and reports."""

import contextlib
import fnmatch
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from placeops.registry import Array, is_inexact, reason_of

from ..cases.derived import Skipped, Source, has_finite, seeded
from ..cases.resize import Lengths
from ..cases.shrink import shrink, with_inputs
from ..cases.sizes import Sized
from ..compare import STRICT
from ..oracle.ambiguity import SPECIAL
from ..oracle.oracle import Oracle
from ..reports.report import Report, Result
from ..runners.isolation import HUNG, ChildLostError, RunnerHandle
from ..runners.jobs import Job
from ..samples import Sample
from ..trials.memory import same_bits
from ..trials.strides import CONTIGUOUS
from ..trials.verdict import Verdict
from .cases import SMALL, Cases, small_lengths
from .example import Example
from .resize import Calls, FunctionResizer, case_name
from .sample import COTANGENT
from .signature import Probe, infer_signature

_MAX_FAILURES = 3
"""The failures kept for one example. One fault tends to fail many cases, and each is shrunk."""
_IF_ALWAYS_ONE = (
    "\n  if the example's sizes of 1 never change, pass keep_sizes=[1] or --keep-size 1"
)


class FunctionFailure(Result):
    """A Result that also has its shrunk inputs, on the examples' device and with their strides."""

    inputs: Any
    """The inputs in the example's form: a tuple of arguments, or a dict of keywords."""
    cotangents: Mapping[str, Array]
    """The cotangents by the name of their output, if gradients were checked."""
    parameters: Mapping[str, Array]
    """A module's parameters and buffers, for `torch.func.functional_call`."""


class _Failure(NamedTuple):
    position: int
    """Of its result in the report."""
    oracle: Oracle
    verdict: Verdict


class _StopChecking(BaseException):
    """It is no Exception, so that nothing takes it for a reference's refusal."""


class ExampleCheck:
    def __init__(
        self,
        example: Example,
        label: str,
        runner: RunnerHandle,
        report: Report,
        skip: Collection[str],
    ) -> None:
        self._example, self._label, self._runner = example, label, runner
        self._report, self._skip = report, skip
        self._failures: list[_Failure] = []
        self._resizer: FunctionResizer | None = None
        self._latest: tuple[Oracle, Lengths, Verdict] | None = None
        self._is_recording = True
        self._recorded: dict[str, str] = {}
        """The status of each case so far."""
        self.used_patterns: set[str] = set()
        self.passed_other_inputs = False
        """Whether a case passed whose values or sizes are not the example's."""

    def run(
        self,
        wrt: Sequence[int | str] | None,
        writes: Sequence[int | str],
        keep_sizes: Collection[int],
        quick: bool,
        progress: Callable[[list[Any]], Iterable[Any]],
    ) -> None:
        try:
            for line in infer_signature(
                self._example, self._label, wrt, writes, self._probe, self._is_skipped
            ):
                self._note(line)
            self._runner.close()  # so that a forked child knows the signature
            self._check_example()
            self._check_derived(keep_sizes, quick, progress)
        except _StopChecking:
            self._report.finished = False
        except Exception:  # a kernel's fault may have ended its CUDA context
            if not self._failures:
                raise
            self._report.finished = False
        self._is_recording = False
        for failure in self._failures:
            self._shrink(failure, keep_sizes)

    def report_nothing_else(self) -> None:
        """Adds the failure of a check that has judged no inputs but its examples."""
        message = (
            "no other inputs than the example's were judged, so a stored answer would pass; "
            "the derived cases were all skipped, declined or left out"
        )
        result = Result(*self._job("derived"), "failed", None, "coverage", message)
        self._report.results.append(self._with_arrays(result, Oracle(self._example.sample, "")))

    def _job(self, case: str) -> Job:
        example = self._example
        return Job(example.function.name, example.dtype.name, self._label, case, example.seed)

    def _note(self, line: str) -> None:
        if line not in self._report.unchecked:
            self._report.unchecked.append(line)

    def _call(self, method: str, case: str, sample: Sample, *arguments: Any) -> Any:
        """Runs the function outside any case. A crash there is a failure all the same."""
        job = self._job(case)
        try:
            return self._runner.call(method, job, *arguments)
        except ChildLostError as error:
            crash = Verdict(Result(*job, "failed", None, "crash", str(error)))
            self._record(case, Oracle(sample, ""), {}, crash)
            if method == "probe":  # the example itself
                raise _StopChecking from None
        return None

    def _probe(self) -> Probe | None:
        self._runner.close()  # so that a forked child has the example as it is now
        found: Probe | None = self._call("probe", "example", self._example.sample)
        return found

    def _check_example(self) -> None:
        oracle = Oracle(self._example.sample.canonical(), "ordinary")
        expectation = oracle.expectation  # which raises if the reference is random
        verdict = self._runner.judge(self._job("example"), oracle)
        floats = [k for k, x in expectation.exact.items() if is_inexact(x.dtype) and x.any()]
        is_small = all(x.size <= SMALL for x in oracle.sample.inputs.values())
        if not expectation.exact:
            verdict = self._skipped("example", "the reference returns no result")
        elif verdict.result.status == "passed" and floats and is_small:
            zeros = {k: np.zeros(x.shape, x.dtype) for k, x in expectation.metas.items() if x}
            if all(x.ratio <= 1 for x in expectation.deviations(zeros, STRICT)):
                reason = "rounding the example's inputs moves its results by all of their size"
                verdict = self._skipped("example", reason)
        self._record("example", oracle, {}, verdict)
        if verdict.result.status != "passed":  # all others would fail alike, or stand in for it
            raise _StopChecking

    def _check_derived(
        self,
        keep_sizes: Collection[int],
        quick: bool,
        progress: Callable[[list[Any]], Iterable[Any]],
    ) -> None:
        resizer = self._find_sizes(keep_sizes)
        for line in resizer.notes:
            self._note(line)
        for name in resizer.unknown:
            self._note(f"large values of {name}: the reference does not show its range")
        base = small_lengths(resizer)
        base = base if base and resizer.accepts(base) else {}  # or no value would be judged
        for case in progress(Cases(self._example, resizer, base).all(quick=quick)):
            if case.id in self._recorded:
                continue
            try:
                if self._is_skipped(case.id):
                    raise Skipped("named in skip=")
                oracle = case.make()
            except Skipped as reason:
                self._report.results.append(self._skipped(case.id, str(reason)).result)
            else:
                self._record(
                    case.id, oracle, case.lengths, self._runner.judge(self._job(case.id), oracle)
                )

    def _find_sizes(self, keep_sizes: Collection[int]) -> FunctionResizer:
        def status(resizer: FunctionResizer, lengths: Lengths) -> str:
            name = case_name(lengths)
            try:
                source = Source(resizer, self._example.sample, usual)
                oracle = source.resized(Sized(lengths), seeded(self._example.seed, name))
            except Skipped:
                return "skipped"
            verdict = self._runner.judge(self._job(name), oracle, self._is_recording)
            self._latest = oracle, lengths, verdict
            if verdict.result.status == "unsupported" and self._is_recording:
                self._note(f"inputs that the function declines with {verdict.result.message}")
            if HUNG in verdict.result.message:  # no other reading is worth the wait
                keep(name)
                raise _StopChecking
            return verdict.result.status

        def keep(case: str) -> None:
            assert self._latest is not None
            result = self._latest[2].result
            # The same name may come again, beside other lengths of the other axes.
            is_new = self._recorded.get(case) not in ("failed", result.status)
            is_wanted = HUNG in result.message or not self._is_skipped(case)
            if self._is_recording and is_new and is_wanted:
                self._record(case, *self._latest)

        def work(sample: Sample, lengths: Lengths) -> int:
            name = case_name(dict(sorted(lengths.items(), key=lambda each: each[1] / each[0].size)))
            return int(self._call("work", name, sample, sample) or 0)

        usual = Oracle(self._example.sample.canonical(), "").typical_scales()
        self._resizer = FunctionResizer(self._example, keep_sizes, Calls(status, keep, work))
        return self._resizer

    def _is_skipped(self, case: str) -> bool:
        found = {x for x in self._skip if fnmatch.fnmatchcase(case, x.replace("[", "[[]"))}
        self.used_patterns |= found
        return bool(found)

    def _skipped(self, case: str, reason: str) -> Verdict:
        return Verdict(Result(*self._job(case), "skipped", message=reason))

    def _record(self, case: str, oracle: Oracle, lengths: Lengths, verdict: Verdict) -> None:
        result, results = replace(verdict.result, case=case), self._report.results
        self._recorded[case] = result.status
        if result.status == "unsupported":
            self._note(f"inputs that the function declines with {result.message}")
        is_evidence = result.status == "passed" and oracle.kind != SPECIAL
        if is_evidence and not self.passed_other_inputs and has_finite(oracle.sample.exact()):
            given, inputs = self._example.sample.inputs, oracle.sample.inputs
            self.passed_other_inputs = not all(same_bits(x, inputs[k]) for k, x in given.items())
        if result.status != "failed":
            results.append(result)
            return
        result.message += _IF_ALWAYS_ONE * any(x.size == 1 and f"{x}=" in case for x in lengths)
        if verdict.worst and verdict.worst.output in self._example.buffers:
            result.message += "\n  if it need not keep this buffer up to date, name that in skip="
        # At once, so that an interrupt while it shrinks does not lose it.
        self._failures.append(_Failure(len(results), oracle, verdict._replace(result=result)))
        results.append(with_inputs(result, oracle, (oracle, result)))
        if len(self._failures) == _MAX_FAILURES or HUNG in result.message:
            raise _StopChecking

    def _shrink(self, failure: _Failure, keep_sizes: Collection[int]) -> None:
        position, oracle, verdict = failure
        shrunk = oracle, verdict.result
        try:
            if HUNG not in verdict.result.message:
                resizer = self._resizer or self._find_sizes(keep_sizes)
                judge = functools.partial(self._runner.judge, verdict.result.job, advises=False)
                shrunk = shrink(oracle, verdict, judge, resizer, resizer.lengths_of(oracle.sample))
        except (Exception, _StopChecking) as error:  # as above; the finding must not be lost
            self._note(f"smaller inputs for {verdict.result.case}: {reason_of(error)}")
        result = with_inputs(verdict.result, oracle, shrunk)
        self._report.results[position] = self._with_arrays(result, shrunk[0])

    def _with_arrays(self, result: Result, oracle: Oracle) -> FunctionFailure:
        example, sample = self._example, oracle.sample
        failure = FunctionFailure(
            **{each.name: getattr(result, each.name) for each in fields(result)}
        )
        failure.inputs, failure.cotangents, failure.parameters = None, {}, {}
        with contextlib.suppress(Exception):  # as above
            layouts = dict.fromkeys(sample.inputs, CONTIGUOUS) | dict(oracle.layouts)
            given = {
                name: example.upload(name, x, layouts[name]) for name, x in sample.inputs.items()
            }
            for name in (each for each in example.wrt if hasattr(given[each], "requires_grad")):
                given[name].requires_grad = True
            arguments = example.arguments(example.function, given, sample.attrs)
            failure.inputs = arguments if example.by_keyword else tuple(arguments.values())
            failure.parameters = {own: given[name] for name, own in example.state.items()}
            failure.cotangents = {
                name.removesuffix(COTANGENT): x
                for name, x in given.items()
                if name.endswith(COTANGENT)
            }
        return failure
