"""The trial of a registered kernel, which adds what only an op or a back end has."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from placeops.program import capture
from placeops.registry import (
    Array,
    InvalidArgumentError,
    Kernel,
    get_backend,
    listed,
    reason_of,
    run_op,
    to_numpy,
)
from placeops.registry.internal import (
    HOST,
    Observer,
    observe,
    open_place,
    parse_place,
    select,
    variants,
)

from ..compare import Expectation
from ..live import advice_under
from ..oracle.inherited import Declared, Inherited, is_deterministic, tolerance_of
from ..oracle.oracle import LONG, RECORDED, SMOOTH, Oracle, subsets
from ..samples import Sample, call_of
from .fault import Declined, Fault
from .memory import has_hook, has_view
from .replays import REPLAY, Outputs, repeated_calls
from .strides import MISALIGNED, STRIDED
from .trial import Trial, differing, is_midsized

_MAX_ALONE = 8


class _NoFallback(Observer):
    def on_call(self, plan: Any, inputs: tuple[Array, ...], proceed: Callable[[], Any]) -> Any:
        if plan.ctx.place != plan.place:
            raise Fault("fallback", f"{plan.call.op.name} fell back to {plan.ctx.place}")
        return proceed()


class KernelTrial(Trial):
    def __init__(
        self, place: str, variant: str, announce: Callable[[str], None] = lambda step: None
    ) -> None:
        self.place, self.variant, self._target = place, variant, parse_place(place)
        open_place(self._target)
        super().__init__(get_backend(self._target.device), self._target.index, announce)

    def tolerance(self, sample: Sample) -> Declared:
        return tolerance_of(call_of(sample), self._target, self.variant)

    def is_deterministic(self, sample: Sample) -> bool:
        return is_deterministic(call_of(sample), self._target, self.variant)

    def advice(self, expectation: Expectation, outputs: Outputs) -> str:
        if isinstance(self.tolerance(expectation.sample), Inherited):
            return advice_under(expectation.sample, self._target)
        return super().advice(expectation, outputs)

    def is_raced(self, oracle: Oracle) -> bool:
        # A composite has no native code but its primitives', which get long cases of their own.
        return self.backend.allows_threads and (oracle.kind, self.variant) != (LONG, "composite")

    def invoke(self, sample: Sample, given: Mapping[str, Array], **options: Any) -> Outputs:
        with observe(_NoFallback()):
            return self._run_op(sample, given, **options)

    def to_host(self, array: Array) -> Array:
        return to_numpy(array).copy()

    def _supports(self, sample: Sample) -> bool:
        if self._kernel(sample) is None:
            return True  # the call then fails, and says why
        return select(call_of(sample), self._target.device, self.variant).kernel is not None

    def _is_picked(self, sample: Sample) -> bool:
        kernel = select(call_of(sample), self._target.device, None).kernel
        return kernel is not None and kernel.name == self.variant

    def _kernel(self, sample: Sample) -> Kernel | None:
        kernels = variants(sample.op.generic or sample.op, self._target.device, sample.dtype.name)
        return next((each for each in kernels if each.name == self.variant), None)

    def refuses(self, sample: Sample, words: str) -> None:
        """Checks that an invalid call is refused, with these words in the message."""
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
        sample, is_smooth = oracle.sample, oracle.kind in (*SMOOTH, RECORDED)
        if not self._supports(sample):
            raise Declined
        ratio, passed = self._run(oracle)
        for reduced in oracle.with_inputs_absent if is_smooth else ():
            self._with_outputs_unwanted(reduced, sample)
        if is_smooth or is_midsized(oracle):
            self._on_views(oracle, passed[0][1])
        # A few cases will do for cpu's own replay, and for a variant that no Program would pick.
        if is_smooth or (self._target != HOST and self._is_picked(sample)):
            self._replayed(passed, oracle.kind)
        return ratio

    def _replayed(self, passed: list[tuple[Expectation, Outputs]], kind: str) -> None:
        """Runs what the back end makes of the call's Program, on each of the values that passed."""
        sample, hooks = passed[0][0].sample, ["fuse_steps"] * has_hook(self.backend, "fuse_steps")
        hooks += ["passes"] * bool(self.backend.passes)
        names = list(sample.inputs)

        def call(given: Outputs) -> Outputs:
            return self._run_op(sample, {**sample.inputs, **given})

        def check(subject: str, function: Any, arguments: list[str], values: int) -> None:
            order = [passed[number % values] for number in range(2 + values)]
            inputs = [{name: x.sample.inputs[name] for name in arguments} for x, _ in order]
            calls = repeated_calls(subject, function, self.place, inputs, self.announce)
            for (expectation, alone), (step, outputs) in zip(order, calls, strict=True):
                if differing(alone, outputs):
                    self._compare(REPLAY, expectation, outputs, step)

        if hooks and self.variant == "composite":
            check(f"the composite, through {' and '.join(hooks)}", call, names, len(passed))
        if hooks or has_hook(self.backend, "compile_program"):
            captured = capture(call, place=self.place, optimize=False)
            subject = "the captured op, through compile_program"
            check(subject, captured, names, len(passed))
            if kind == "ordinary" and names[1:]:  # as weights are, which a back end may pack
                check(f"{subject} with {listed(names[1:])} constant", captured, names[:1], 1)

    def _with_outputs_unwanted(self, reduced: Expectation, full: Sample) -> None:
        if not self._supports(reduced.sample):
            return
        absent = [name for name in full.inputs if name not in reduced.sample.inputs]
        present = [name for name, meta in reduced.metas.items() if meta is not None]
        for wanted in subsets(present):
            if absent or len(wanted) < len(present):
                step = f"asking for {listed(wanted)}" + (
                    f" without {listed(absent)}" if absent else ""
                )
                outputs = self._call(reduced.sample, step, outputs=list(wanted))
                self._compare(
                    "combinations", reduced, {name: outputs[name] for name in wanted}, step
                )

    def _on_views(self, oracle: Oracle, passed: Outputs) -> None:
        sample, is_small = oracle.sample, oracle.kind != LONG
        names = [name for name in sample.inputs if name not in sample.op.shape_only]
        trials = [dict.fromkeys(names, MISALIGNED)]
        if is_small and len(names) > 1:  # a kernel may test one address, and assume the others
            trials += [{name: MISALIGNED} for name in names[:_MAX_ALONE]]
        if is_small and (kernel := self._kernel(sample)) and kernel.strided:
            trials += [dict.fromkeys(names, layout) for layout in STRIDED]
            trials += [dict(zip(names, itertools.cycle(STRIDED)))] if len(names) > 1 else []
        for layouts in trials if names else ():
            if not has_view(
                self._target, layout := next(iter(layouts.values())), sample.inputs[names[0]].dtype
            ):
                continue
            if layout == MISALIGNED:
                check, step = "misaligned", f"with {listed(layouts)} one element off alignment"
            else:
                check, step = "strides", "with " + listed(map(" ".join, layouts.items()))
            outputs = self._call(sample, step, raising=check, layouts=layouts)
            if differing(passed, outputs):
                self._compare(check, oracle.expectation, outputs, step)

    def _run_op(
        self, sample: Sample, given: Mapping[str, Array], **options: Any
    ) -> dict[str, Array]:
        options |= {"place": self.place, "variant": self.variant}
        return sample.op.unpack(run_op(sample.op, **given, **sample.attrs, **options))
