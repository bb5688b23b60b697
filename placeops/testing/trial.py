"""Everything that is checked of one kernel on one call."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from placeops.registry import (
    Array,
    InvalidArgumentError,
    check_call,
    list_kernels,
    listed,
    reason_of,
    run_op,
    to_numpy,
    to_place,
)
from placeops.registry.backends import parse_place
from placeops.registry.observers import Observer, observe
from placeops.registry.selection import select

from .compare import Deviation, Expectation
from .differences import FiniteDifferences
from .samples import Sample, gradient_sample

SMOOTH = ("ordinary", "ragged")
RECORDED = "recorded"
_MOST_COMBINATIONS = 64


class Fault(Exception):  # noqa: N818 - a finding, not an error of ours
    def __init__(self, check: str, message: str, worst: Deviation | None = None) -> None:
        super().__init__(message)
        self.check, self.worst = check, worst


class _NoFallback(Observer):
    def on_call(self, plan: Any, inputs: tuple[Array, ...], proceed: Callable[[], Any]) -> Any:
        if plan.ctx.place != plan.place:
            raise Fault("fallback", f"{plan.call.op.name} fell back to {plan.ctx.place}")
        return proceed()


class Oracle:
    """What is known of one call without the device. Every variant shares it."""

    def __init__(self, sample: Sample, kind: str) -> None:
        self.sample, self.kind = sample, kind

    @functools.cached_property
    def expectation(self) -> Expectation:
        return Expectation(self.sample)

    @functools.cached_property
    def differences(self) -> FiniteDifferences | None:
        applies = self.kind in SMOOTH and self.sample.origin is not None
        return FiniteDifferences(self.expectation) if applies else None

    @functools.cached_property
    def with_other_values(self) -> Expectation:
        """A call of the same signature, with the elements of each input in reverse order."""
        sample, origin = self.sample, self.sample.origin
        if origin is None:
            return Expectation(_reversed(sample))
        saved = origin.op.input_names + origin.op.output_names
        cotangents = {name: x for name, x in sample.inputs.items() if name not in saved}
        return Expectation(gradient_sample(sample.op, _reversed(origin), cotangents))

    @functools.cached_property
    def with_inputs_absent(self) -> list[Expectation]:
        """The call with each combination of its optional inputs left out, the full call first."""
        slots = self.sample.op.inputs
        optional = [
            slot.name for slot in slots if slot.optional and slot.name in self.sample.inputs
        ]
        return [
            self.expectation,
            *(Expectation(self.sample.without(names)) for names in _subsets(optional)),
        ]


def _reversed(sample: Sample) -> Sample:
    return replace(
        sample, inputs={name: np.array(np.flip(x), order="C") for name, x in sample.inputs.items()}
    )


def _subsets(names: list[str]) -> Iterator[tuple[str, ...]]:
    """Those that are not empty, the small ones first."""
    sized = (itertools.combinations(names, size) for size in range(1, len(names) + 1))
    return itertools.islice(itertools.chain.from_iterable(sized), _MOST_COMBINATIONS)


def _same_bits(a: Array, b: Array) -> bool:
    return a is b or (a is not None and b is not None and a.tobytes() == b.tobytes())


@dataclass
class Trial:
    place: str
    variant: str
    announce: Callable[[str], None] = lambda step: None
    """Told of each step before it starts, in case the kernel kills the process."""
    _latest: dict[str, Array] = field(default_factory=dict, init=False)
    """The last call's outputs, on the device."""

    def supports(self, sample: Sample) -> bool:
        if self._kernel(sample) is None:
            return True  # the call then fails, and says why
        call = check_call(sample.op, (), {**sample.inputs, **sample.attrs})[0]
        return select(call, parse_place(self.place).device, self.variant).kernel is not None

    def _kernel(self, sample: Sample) -> Any:
        kernels = list_kernels(sample.op, parse_place(self.place).device)
        key = sample.dtype.name, self.variant
        return next((each for each in kernels if (each.dtype, each.name) == key), None)

    def refuses(self, sample: Sample, words: str) -> None:
        """For an invalid case."""
        try:
            run_op(
                sample.op,
                **sample.inputs,
                **sample.attrs,
                place=self.place,
                variant=self.variant,
            )
        except InvalidArgumentError as error:
            if words not in str(error):
                raise Fault(
                    "refusal", f"the error does not say {words!r}: {reason_of(error)}"
                ) from None
        else:
            raise Fault("refusal", "an invalid call was accepted")

    def run(self, oracle: Oracle) -> float:
        """Returns the worst error over its limit, or raises the first Fault."""
        sample, expectation = oracle.sample, oracle.expectation
        outputs, first = self._call(sample), self._latest
        ratio = self._compare("values", expectation, outputs)
        if oracle.differences is not None:
            ratio = max(
                ratio, _require_within("differences", oracle.differences.deviations(outputs))
            )
        again = self._call(sample, "repeating the call")
        if differing := [name for name in outputs if not _same_bits(outputs[name], again[name])]:
            raise Fault("repeat", f"the same call gave other bits in {listed(differing)}")
        if oracle.kind in SMOOTH:
            other, step = oracle.with_other_values, "on other values of the same shapes"
            self._compare("state", other, self._call(other.sample, step), step)
            for name, array in first.items():
                if array is not None and not _same_bits(to_numpy(array), outputs[name]):
                    raise Fault("state", f"a later call overwrote {name}")
        if oracle.kind in (*SMOOTH, RECORDED):
            for reduced in oracle.with_inputs_absent:
                self._with_outputs_unwanted(reduced, sample)
            if parse_place(self.place).device == "cpu" and self._kernel(sample).strided:
                self._compare(
                    "strides", expectation, self._call(sample, "with strides", strided=True)
                )
        return ratio

    def _with_outputs_unwanted(self, reduced: Expectation, full: Sample) -> None:
        if not self.supports(reduced.sample):
            return
        absent = [name for name in full.inputs if name not in reduced.sample.inputs]
        present = [name for name, meta in reduced.metas.items() if meta is not None]
        for wanted in _subsets(present):
            if absent or len(wanted) < len(present):
                step = f"asking for {listed(wanted)}" + (
                    f" without {listed(absent)}" if absent else ""
                )
                outputs = self._call(reduced.sample, step, outputs=list(wanted))
                self._compare(
                    "combinations", reduced, {name: outputs[name] for name in wanted}, step
                )

    def _compare(
        self, check: str, expectation: Expectation, outputs: dict[str, Array], step: str = ""
    ) -> float:
        is_oracle = (parse_place(self.place).device, self.variant) == (
            "cpu",
            expectation.sample.oracle,
        )
        try:
            deviations = expectation.deviations(outputs, analytic_only=is_oracle)
        except AssertionError as error:
            raise Fault("shape", str(error)) from None
        return _require_within(check, deviations, step)

    def _call(
        self, sample: Sample, step: str = "", *, strided: bool = False, **options: Any
    ) -> dict[str, Array]:
        """Run the kernel on copies of the inputs, and check that it left them alone."""
        self.announce(step)
        prefix = f"{step}: " if step else ""
        copy = (lambda x: np.stack([x, x], -1)[..., 0]) if strided else np.copy
        try:
            given = {name: to_place(copy(x), self.place) for name, x in sample.inputs.items()}
            with observe(_NoFallback()):
                result = run_op(
                    sample.op,
                    **given,
                    **sample.attrs,
                    place=self.place,
                    variant=self.variant,
                    **options,
                )
            self._latest = made = sample.op.unpack(result)
            outputs = {name: None if x is None else to_numpy(x).copy() for name, x in made.items()}
        except Fault:
            raise
        except (Exception, SystemExit) as error:
            raise Fault("exception", prefix + reason_of(error)) from error
        for name, array in given.items():
            if not _same_bits(to_numpy(array), sample.inputs[name]):
                raise Fault("inputs", f"{prefix}the kernel wrote to its input {name}")
            for output, value in made.items():
                if not sample.op.returns_view and _overlap(value, array):
                    raise Fault("inputs", f"{prefix}{output} shares memory with the input {name}")
        return outputs


def _overlap(a: Array, b: Array) -> bool:
    on_host = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    return bool(np.may_share_memory(np.asarray(a), np.asarray(b))) if on_host else a is b


def _require_within(check: str, deviations: Iterable[Deviation], step: str = "") -> float:
    worst = max(deviations, key=lambda each: each.ratio, default=None)
    if worst is not None and worst.ratio > 1:
        raise Fault(check, f"{step}: {worst}" if step else str(worst), worst)
    return 0.0 if worst is None else worst.ratio
