"""Checks a function on one example and on all that is derived from it, and reports."""

import contextlib
import fnmatch
from collections.abc import Collection, Mapping
from typing import Any

from placeops.registry import Array, InvalidArgumentError, is_inexact, listed, reason_of

from ..reports.report import Report, Result
from ..samples import widen
from ..trials.memory import same_bits
from .cases import Cases
from .example import COTANGENT, CallError
from .judge import Judge, Verdict
from .layouts import upload
from .shrink import shrink
from .sizes import Axis, Inputs, Resizer, Sizes

_MAX_FAILURES = 3
"""The failures kept for one example. One fault tends to fail many cases, and each is shrunk."""
_NO_RESULTS = Verdict(
    "skipped", message="the reference returns no result; return any array that it writes to"
)


class FunctionFailure(Result):
    """A Result that also has its shrunk inputs, on the examples' device and with their strides."""

    inputs: Any
    """The inputs in the example's form: a tuple of arguments, or a dict of keywords."""
    cotangents: Mapping[str, Array]
    """The cotangents by the name of their output, if gradients were checked."""


class _StopChecking(Exception):  # noqa: N818 - no error
    pass


class ExampleCheck:
    def __init__(
        self, judge: Judge, report: Report, names: tuple[str, str], skip: Collection[str]
    ) -> None:
        """`names` are the function's and the example's."""
        self._judge, self._report, self._names, self._skip = judge, report, names, skip
        self._example = judge.example
        self._failures: list[tuple[str, Inputs, Verdict]] = []
        self.passed_other_inputs = False
        """Whether a case passed whose values or sizes are not the example's."""

    def run(self, keep_sizes: Collection[int], *, quick: bool) -> None:
        given = Inputs(self._example.arrays)
        self._find_untracked(given)
        try:
            exact = self._judge.expectation(given).exact
        except CallError as error:
            if isinstance(error.__cause__, InvalidArgumentError):  # which says all
                raise error.__cause__ from None
            try:
                self._example.run(self._judge.reference, given.arrays)
            except CallError as plain:  # so float64 is not the cause
                problem = f"the reference fails on {self._names[1]}: {plain}"
                raise InvalidArgumentError(problem) from plain.__cause__
            raise InvalidArgumentError(
                f"the reference fails on {self._names[1]} in float64: {error}\n"
                "Its floating-point arrays are widened, so pass any weights as arguments too."
            ) from error.__cause__
        resizer = Resizer(self._example, self._judge.reference, exact, keep_sizes)
        cases = Cases(self._judge, resizer, self._record, self._is_skipped)
        try:
            verdict = self._judge(given) if self._has_results(exact) else _NO_RESULTS
            self._record("example", given, verdict)
            if verdict.status != "passed":  # all others would fail alike, or stand in for it
                raise _StopChecking
            cases.check_all(quick=quick)
        except _StopChecking:
            self._report.finished = False
        except Exception:  # a kernel's fault may have ended its CUDA context
            if not self._failures:
                raise
            self._report.finished = False
        if cases.axes is not None:
            self._note_sizes(resizer, cases.axes)
        self._report_failures(resizer, cases.axes)

    def _has_results(self, exact: Mapping[str, Array]) -> bool:
        """Does the reference return something, other than a status for what it wrote in place?"""
        if not exact or any(x.ndim or is_inexact(x.dtype) for x in exact.values()):
            return bool(exact)
        wide = {name: widen(x) for name, x in self._example.arrays.items()}
        return not self._example.run(self._judge.reference, wide, watch_inputs=True).written

    def report_nothing_else(self) -> None:
        """Adds the failure of a check that has judged no inputs but its examples."""
        message = (
            "no other inputs than the example's were judged, so a stored answer would pass; "
            "the derived cases were all skipped, declined or left out"
        )
        failure = FunctionFailure(*self._fields("derived"), "failed", None, "coverage", message)
        failure.inputs, failure.cotangents = self._on_device(Inputs(self._example.arrays))
        self._report.results.append(failure)

    def _note(self, line: str) -> None:
        if line not in self._report.unchecked:
            self._report.unchecked.append(line)

    def _find_untracked(self, given: Inputs) -> None:
        """Finds the outputs that the function does not differentiate, such as a statistic.

        The main output, which is the first of the largest, is never excused.
        """
        with contextlib.suppress(CallError):  # the first case reports it
            own, full = (
                self._example.run(function, arrays).cotangents if self._example.wrt else {}
                for function, arrays in (
                    (self._judge.function, given.arrays),
                    (self._judge.reference, {k: widen(x) for k, x in given.arrays.items()}),
                )
            )
            names = sorted(key.removesuffix(COTANGENT) for key in full.keys() - own.keys())
            if names and max(full, key=lambda key: full[key].size) in own:
                self._example.untracked = set(names)
                self._note(f"gradients through {listed(names)}, which autograd does not track")

    def _note_sizes(self, resizer: Resizer, axes: list[Axis]) -> None:
        rules = {size: axis for axis in axes for size in axis.sizes}
        for line in resizer.unchecked:
            self._note(line)
        for size, name in resizer.names.items():
            if size not in rules:
                self._note(f"{name} other than {size}, which the function or its reference refuses")
            elif rules[size].name == name and (step := rules[size].step) > 1:
                self._note(f"{name} other than multiples of {step}, which are all that is accepted")

    def _is_skipped(self, case: str) -> bool:
        return any(fnmatch.fnmatchcase(case, each.replace("[", "[[]")) for each in self._skip)

    def _fields(self, case: str) -> tuple[str, str, str, str, int]:
        dtype = self._example.narrowest or next(iter(self._example.arrays.values())).dtype
        return self._names[0], dtype.name, self._names[1], case, self._example.seed

    def _record(self, case: str, inputs: Inputs, verdict: Verdict) -> None:
        if verdict.status == "unsupported":
            self._note(f"inputs that the function declines with {verdict.message}")
        if verdict.status == "passed" and not self.passed_other_inputs:
            given = self._example.arrays
            self.passed_other_inputs = not all(
                same_bits(x, given[name]) for name, x in inputs.arrays.items()
            )
        if verdict.status != "failed":
            self._report.results.append(Result(*self._fields(case), *verdict))
            return
        self._failures.append((case, inputs, verdict))
        if len(self._failures) == _MAX_FAILURES:
            raise _StopChecking

    def _report_failures(self, resizer: Resizer, axes: list[Axis] | None) -> None:
        def is_accepted(axis: Axis, sizes: Sizes) -> bool:
            with contextlib.suppress(CallError):
                return bool(self._judge.expectation(resizer.resized(sizes)))
            return False

        for case, inputs, verdict in self._failures:
            arguments, cotangents, label = None, dict[str, Array](), "inputs"
            try:
                axes = resizer.find_axes(is_accepted) if axes is None else axes
                smaller, verdict = shrink(inputs, verdict, axes, self._judge, resizer)
                label, inputs = label if smaller is inputs else "shrunk to", smaller
                arguments, cotangents = self._on_device(inputs)
            except Exception as error:  # as above; the finding must not be lost
                self._note(f"smaller inputs for {case}, since that raised {reason_of(error)}")
            message = f"{verdict.message}\n  {label}: {inputs}"
            failure = FunctionFailure(*self._fields(case), *verdict._replace(message=message))
            failure.inputs, failure.cotangents = arguments, cotangents
            self._report.results.append(failure)

    def _on_device(self, inputs: Inputs) -> tuple[Any, dict[str, Array]]:
        example, cotangents = self._example, {}
        given = example.upload(inputs.arrays, inputs.layouts)
        for name in (each for each in example.wrt if hasattr(given[each], "requires_grad")):
            given[name].requires_grad = True
        with contextlib.suppress(CallError):  # the failure may be just that
            drawn = (
                example.run(self._judge.function, inputs.arrays).cotangents if example.wrt else {}
            )
            for key, values in drawn.items():
                array = upload(example.library, values, (), inputs.layouts.get(key, ""))
                cotangents[key.removesuffix(COTANGENT)] = array
        return example.arguments(given), cotangents
