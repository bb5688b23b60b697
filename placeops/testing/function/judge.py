"""Everything that is checked of a function on one set of inputs."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from placeops.registry import Array, TensorMeta, is_inexact, listed

from ..cases.lengths import repeated
from .example import GRAD, CallError, Example, Outcome
from .limits import Expectation
from .sizes import Inputs

REFUSED = "the reference refuses the inputs"
UNDEFINED = "the reference gives no finite result"
_DECLINING = "\n  to decline an input, raise NotImplementedError or AssertionError"
_OTHER_VALUES = (
    "\n  it takes other values of these shapes, and may decline only a shape or a layout;"
    "\n  name a case that is outside its domain in skip="
)


class Verdict(NamedTuple):
    """The last fields of a Result."""

    status: str
    ratio: float | None = None
    check: str = ""
    message: str = ""


def _failed(check: str, message: str, ratio: float | None = None) -> Verdict:
    return Verdict("failed", ratio, check, message)


def _signature(inputs: Inputs) -> object:
    return tuple(x.shape for x in inputs.arrays.values()), tuple(inputs.layouts.items())


@dataclass
class Judge:
    function: Callable[..., Any]
    reference: Callable[..., Any]
    example: Example
    rounds_intermediates: bool
    deterministic: bool
    _last: tuple[object, Expectation] | None = None
    _usual_gradient: float = 0
    _is_example_in_range: bool = True
    _taken: set[object] = field(default_factory=set)
    """The shapes and layouts of the calls that the function has answered."""

    def expectation(self, inputs: Inputs) -> Expectation:
        """The reference's results. The last are kept, for the cases that differ only in layout."""
        if self._last is None or self._last[0] is not inputs.arrays:
            made = Expectation(self.example, self.reference, inputs.arrays, self._usual_gradient)
            if inputs.arrays is self.example.arrays:
                self._usual_gradient = made.largest_gradient
                self._is_example_in_range = made.is_in_range
            self._last = inputs.arrays, made
        return self._last[1]

    def __call__(self, inputs: Inputs) -> Verdict:
        try:
            expected = self.expectation(inputs)
        except CallError:
            return Verdict("skipped", message=REFUSED)
        is_example = inputs.arrays is self.example.arrays and not inputs.layouts
        if not (is_example or any(np.isfinite(x).any() for x in expected.exact.values())):
            return Verdict("skipped", message=UNDEFINED)
        try:
            first, second = (self._call(inputs, expected) for _ in range(2))
        except CallError as error:
            if isinstance(error.__cause__, NotImplementedError | AssertionError) and not is_example:
                # Where there is no finite answer, an error is as good as a NaN.
                is_outside = self._is_example_in_range and not expected.is_in_range
                if not is_outside and self._takes_other_values(inputs):
                    return _failed("exception", str(error) + _OTHER_VALUES)
                return Verdict("unsupported", message=str(error))
            is_guard = isinstance(error.__cause__, ValueError) and not is_example
            return _failed("exception", str(error) + _DECLINING * is_guard)
        if first.written:
            return _failed("inputs", f"the function wrote to {listed(first.written)}")
        verdict = self._compare(first, expected, inputs)
        differing = [
            name
            for name, x in first.results.items()
            if name not in second.results or x.tobytes() != second.results[name].tobytes()
        ]
        if verdict.status != "passed" or not differing:
            return verdict
        if (verdict := self._compare(second, expected, inputs)).status != "passed":
            return verdict._replace(message=f"on a second call, {verdict.message}")
        if not self.deterministic:
            return verdict
        return _failed(
            "repeat",
            f"the same call gave other bits in {listed(differing)}; "
            "it would pass with deterministic=False",
        )

    def _call(self, inputs: Inputs, expected: Expectation) -> Outcome:
        # An allocator reuses what was freed last, which may hold the right result of another call.
        dtype = self.example.narrowest or np.dtype(np.float32)
        poison = [np.full(x.shape, math.nan, dtype) for x in expected.exact.values()]
        outcome = self.example.run(
            self.function, inputs.arrays, inputs.layouts, poison=poison, watch_inputs=True
        )
        self._taken.add(_signature(inputs))
        return outcome

    def _takes_other_values(self, inputs: Inputs) -> bool:
        """Does it answer in these shapes and layouts, as for the example's values or for 0?"""
        if _signature(inputs) in self._taken:
            return True
        floats = {name: inputs.arrays[name] for name in self.example.floats}
        for values in (
            {name: repeated(self.example.arrays[name], x.shape) for name, x in floats.items()},
            {name: np.zeros_like(x) for name, x in floats.items()},
            {name: np.zeros_like(x) for name, x in inputs.arrays.items()},
        ):
            with contextlib.suppress(CallError):
                self.example.run(self.function, {**inputs.arrays, **values}, inputs.layouts)
                return True
        return False

    def _compare(self, outcome: Outcome, expected: Expectation, inputs: Inputs) -> Verdict:
        if outcome.results.keys() != expected.exact.keys():
            given, wanted = (listed(each) for each in (outcome.results, expected.exact))
            return _failed("shape", f"the function gives {given}, and the reference {wanted}")
        if expected.cotangents and not outcome.cotangents:
            return _failed("gradient", "no result requires grad, though the reference's does")
        verdict = Verdict("passed", 0.0)
        for name, actual in outcome.results.items():
            if problem := self._wrong_form(name, actual, expected):
                return _failed("shape", problem)
            is_ambiguous = inputs.has_ties and (name.endswith(GRAD) or not is_inexact(actual.dtype))
            if is_ambiguous or not actual.size:
                continue
            worst = expected.deviation(name, actual, rounds_intermediates=self.rounds_intermediates)
            if worst.ratio <= 1:
                if verdict.ratio is not None:
                    verdict = Verdict("passed", max(verdict.ratio, worst.ratio))
            elif expected.is_lost_alike(name, actual):
                reason = f"the reference loses {name} too, in the example's dtype"
                verdict = Verdict("skipped", message=reason)
            else:
                hint = "; it would pass with rounds_intermediates=True"
                message = str(worst) + hint * self._passes_if_declared(outcome, expected)
                if expected.differs_only_at_ties(name, actual):
                    message += "\n  rounding the inputs moves the reference here too, as at a tie"
                return _failed(
                    "gradient" if name.endswith(GRAD) else "values", message, worst.ratio
                )
        return verdict

    def _wrong_form(self, name: str, actual: Array, expected: Expectation) -> str | None:
        """What is wrong with a result's shape or dtype, or None.

        A reference may widen its result, so a narrower input's dtype is right too.
        """
        exact, dtypes = expected.exact[name], [x.dtype for x in self.example.arrays.values()]
        kinds = {"c" if x.dtype.kind == "c" else is_inexact(x.dtype) for x in (actual, exact)}
        if actual.shape == exact.shape and len(kinds) == 1:
            if not is_inexact(actual.dtype) or set(dtypes) == {actual.dtype}:
                return None
            own = expected.own_precision.get(name, actual).dtype
            if actual.dtype == own or (actual.dtype in dtypes and actual.itemsize < own.itemsize):
                return None
        wanted = TensorMeta.of(expected.own_precision.get(name, exact))
        return f"{name} is {TensorMeta.of(actual)}, expected {wanted}"

    def _passes_if_declared(self, outcome: Outcome, expected: Expectation) -> bool:
        return not self.rounds_intermediates and all(
            not self._wrong_form(name, x, expected)
            and (not x.size or expected.deviation(name, x, rounds_intermediates=True).ratio <= 1)
            for name, x in outcome.results.items()
        )
