"""Everything that is checked of one kernel on one call."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from placeops.program import capture
from placeops.registry import (
    Array,
    InvalidArgumentError,
    Kernel,
    Place,
    check_call,
    get_backend,
    listed,
    reason_of,
    run_op,
    synchronize,
    to_numpy,
    to_place,
)
from placeops.registry.internal import (
    HOST,
    Observer,
    as_c_array,
    cached_property,
    observe,
    parse_place,
    select,
    variants,
)

from ..cases.resize import rises
from ..compare import Deviation, Expectation
from ..oracle.differences import FiniteDifferences
from ..samples import Sample, gradient_sample
from .fault import Fault, reporting
from .memory import LARGE, NAN, DebugMemory, has_hook, has_view, same_bits
from .replays import REPLAY, Outputs, on_host, repeated_calls
from .strides import CONTIGUOUS, MISALIGNED, STRIDED
from .threads import run_together

SMOOTH = ("ordinary", "ragged")
RECORDED, LONG = "recorded", "long"
_MAX_COMBINATIONS, _MAX_ALONE, _MAX_COMPARED = 64, 8, 4
_MIDSIZED_ELEMENTS = 150_000
"""A size long enough for vector paths and races, and short enough for several more calls."""
_RACING_ELEMENTS, _FULL_SPEED_SECONDS = 2**15, 0.002
"""The fewest elements at which two calls overlap in native code, and how long they are raced."""
_CAUSES = (
    (
        "poison",
        "using_allocator",
        {"poison": LARGE},
        "is not all written, or depends on uninitialized memory",
    ),
    ("guard", "strided_view", {"padding": LARGE}, "depends on memory outside an input"),
)


class _NoFallback(Observer):
    def on_call(self, plan: Any, inputs: tuple[Array, ...], proceed: Callable[[], Any]) -> Any:
        if plan.ctx.place != plan.place:
            raise Fault("fallback", f"{plan.call.op.name} fell back to {plan.ctx.place}")
        return proceed()


class Oracle:
    """What is known of one call without the device. Every variant shares it."""

    def __init__(self, sample: Sample, kind: str) -> None:
        self.sample, self.kind = sample, kind

    @cached_property
    def expectation(self) -> Expectation:
        return Expectation(self.sample)

    @cached_property
    def differences(self) -> FiniteDifferences | None:
        applies = self.kind in SMOOTH and self.sample.origin is not None
        return FiniteDifferences(self.expectation) if applies else None

    @cached_property
    def other_sample(self) -> Sample:
        """A call of the same signature, with the elements of each input in reverse order."""
        sample, origin = self.sample, self.sample.origin
        if origin is None:
            return _reversed(sample)
        saved = origin.op.input_names + origin.op.output_names
        cotangents = {name: x for name, x in sample.inputs.items() if name not in saved}
        return gradient_sample(sample.op, _reversed(origin), cotangents)

    @cached_property
    def with_other_values(self) -> Expectation | None:
        try:
            return Expectation(self.other_sample)
        except Exception:  # they are outside the op's domain
            return None

    @cached_property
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
    """The call with each input reversed, but for offsets and segment ids, which must still rise."""
    return replace(
        sample,
        inputs={
            name: x if x.dtype.kind in "iu" and rises(x) else np.array(np.flip(x), order="C")
            for name, x in sample.inputs.items()
        },
    )


def _subsets(names: list[str]) -> Iterator[tuple[str, ...]]:
    """The non-empty subsets of the names, the small ones first."""
    sized = (itertools.combinations(names, size) for size in range(1, len(names) + 1))
    return itertools.islice(itertools.chain.from_iterable(sized), _MAX_COMBINATIONS)


def _differing(a: Outputs, b: Outputs) -> list[str]:
    return [name for name in a if not same_bits(a[name], b[name])]


@dataclass
class Trial:
    place: str
    variant: str
    announce: Callable[[str], None] = lambda step: None
    """Called before each step starts, in case the kernel kills the process."""
    _latest: dict[str, Array] = field(default_factory=dict, init=False)
    """The last call's outputs, on the device."""

    @cached_property
    def _target(self) -> Place:
        return parse_place(self.place)

    def supports(self, sample: Sample) -> bool:
        if self._kernel(sample) is None:
            return True  # the call then fails, and says why
        call = check_call(sample.op, (), {**sample.inputs, **sample.attrs})[0]
        return select(call, self._target.device, self.variant).kernel is not None

    def _is_picked(self, sample: Sample) -> bool:
        call = check_call(sample.op, (), {**sample.inputs, **sample.attrs})[0]
        kernel = select(call, self._target.device, None).kernel
        return kernel is not None and kernel.name == self.variant

    def _kernel(self, sample: Sample) -> Kernel | None:
        kernels = variants(sample.op.generic or sample.op, self._target.device, sample.dtype.name)
        return next((each for each in kernels if each.name == self.variant), None)

    def _declared(self, sample: Sample) -> Kernel | type[Kernel]:
        """The Kernel with this variant's declarations, or the class, for an unlisted composite."""
        return self._kernel(sample) or Kernel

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
        """Returns the worst error over its limit, or raises the first Fault."""
        sample, kind = oracle.sample, oracle.kind
        outputs, first = self._call(sample), self._latest
        with self._blaming_memory(sample, outputs):
            ratio = self._compare("values", oracle.expectation, outputs)
        if oracle.differences is not None:
            judge = functools.partial(oracle.differences.deviations, outputs)
            ratio = max(ratio, self._require_within("differences", sample, judge))
        self._repeat(oracle, outputs)
        passed, other_outputs = [(oracle.expectation, outputs)], None
        # Without its forward call, a grad op's saved inputs would not fit other values.
        can_vary = kind in (*SMOOTH, RECORDED) and (sample.origin or not sample.op.forward)
        if can_vary and (other := oracle.with_other_values):
            step = "on other values of the same shapes"
            self._compare("state", other, other_outputs := self._call(other.sample, step), step)
            for name, array in first.items():
                if array is not None and not same_bits(to_numpy(array), outputs[name]):
                    raise Fault("state", f"a later call overwrote {name}")
            passed.append((other, other_outputs))
        if kind in (*SMOOTH, RECORDED):
            for reduced in oracle.with_inputs_absent:
                self._with_outputs_unwanted(reduced, sample)
        sizes = (x.size for x in (*sample.inputs.values(), *outputs.values()) if x is not None)
        size = max(sizes, default=0)
        is_midsized = kind == LONG and size <= _MIDSIZED_ELEMENTS
        if kind in (*SMOOTH, RECORDED) or is_midsized:
            self._on_views(oracle, outputs)
        # A composite has no native code but its primitives', which get long cases of their own.
        overlaps = is_midsized and size >= _RACING_ELEMENTS and self.variant != "composite"
        if (kind == "ordinary" or overlaps) and get_backend(self._target.device).allows_threads:
            self._in_two_threads(oracle, outputs, other_outputs)
        # A few cases will do for cpu's own replay, and for a variant that no Program would pick.
        if kind in (*SMOOTH, RECORDED) or (self._target != HOST and self._is_picked(sample)):
            self._replayed(passed, kind)
        return ratio

    def _replayed(self, passed: list[tuple[Expectation, Outputs]], kind: str) -> None:
        """Runs what the back end makes of the call's Program, on each of the values that passed."""
        sample, hooks = passed[0][0].sample, ["fuse_steps"] * has_hook(self._target, "fuse_steps")
        hooks += ["passes"] * bool(get_backend(self._target.device).passes)
        names = list(sample.inputs)

        def call(given: Outputs) -> Outputs:
            return self._run_op(sample, {**sample.inputs, **given})

        def check(subject: str, function: Any, arguments: list[str], values: int) -> None:
            order = [passed[number % values] for number in range(2 + values)]
            inputs = [{name: x.sample.inputs[name] for name in arguments} for x, _ in order]
            calls = repeated_calls(subject, function, self.place, inputs, self.announce)
            for (expectation, alone), (step, outputs) in zip(order, calls, strict=True):
                if _differing(alone, outputs):
                    self._compare(REPLAY, expectation, outputs, step)

        if hooks and self.variant == "composite":
            check(f"the composite, through {' and '.join(hooks)}", call, names, len(passed))
        if hooks or has_hook(self._target, "compile_program"):
            captured = capture(call, place=self.place, optimize=False)
            subject = "the captured op, through compile_program"
            check(subject, captured, names, len(passed))
            if kind == "ordinary" and names[1:]:  # as weights are, which a back end may pack
                check(f"{subject} with {listed(names[1:])} constant", captured, names[:1], 1)

    def _repeat(self, oracle: Oracle, outputs: Outputs) -> None:
        """Repeats the call, with other bytes in the memory that the kernel must not read."""
        sample, step = oracle.sample, "repeating the call"
        again = self._call(sample, step, poison=LARGE, padding=LARGE)
        if not (differing := _differing(outputs, again)):
            return
        deterministic, problem = self._declared(sample).deterministic, step
        if deterministic:
            problem = f"the same call gave other bits in {listed(differing)}"
        with self._blaming_memory(sample, outputs):
            self._compare("repeat", oracle.expectation, again, problem)
        if deterministic:
            raise Fault("repeat", f"{problem}. It would pass with deterministic=False.")

    @contextlib.contextmanager
    def _blaming_memory(self, sample: Sample, outputs: Outputs) -> Iterator[None]:
        """Name the cause of a wrong result, if it follows the poison or the inputs' padding."""
        try:
            yield
        except Fault as fault:
            for check, hook, fill, cause in _CAUSES:
                if has_hook(self._target, hook) and (names := self._moved(sample, outputs, fill)):
                    raise Fault(check, f"{listed(names)} {cause}: {fault}", fault.worst) from None
            raise

    def _moved(self, sample: Sample, outputs: Outputs, fill: dict[str, Any]) -> list[str]:
        """The outputs that change with this fill, and not by chance."""
        try:
            one, two, control = (self._call(sample, **each) for each in (fill, fill, {}))
        except Fault:
            return []
        results = outputs, one, two, control
        if _differing(one, two) or _differing(outputs, control):  # then only NaN can be followed
            outputs, one, two, control = (
                {name: None if x is None else np.asarray(x != x) for name, x in each.items()}
                for each in results
            )
        is_steady = not (_differing(one, two) or _differing(outputs, control))
        return _differing(outputs, one) if is_steady else []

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

    def _on_views(self, oracle: Oracle, passed: Outputs) -> None:
        sample, is_small = oracle.sample, oracle.kind != LONG
        names = [name for name in sample.inputs if name not in sample.op.shape_only]
        trials = [dict.fromkeys(names, MISALIGNED)]
        if is_small and len(names) > 1:  # a kernel may test one address, and assume the others
            trials += [{name: MISALIGNED} for name in names[:_MAX_ALONE]]
        if is_small and self._declared(sample).strided:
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
            if _differing(passed, outputs):
                self._compare(check, oracle.expectation, outputs, step)

    def _in_two_threads(self, oracle: Oracle, passed: Outputs, other: Outputs | None) -> None:
        """Runs two calls at once. Each must give what it gave alone, or stay within the limits."""
        step = "called from two threads at once, which may share scratch memory"
        try:
            samples = oracle.sample, oracle.other_sample
            alone = passed, other or self._call(samples[1], "on other values of the same shapes")
        except Exception:  # the reversed values are outside the op's domain
            return
        self.announce(step)
        with reporting("threads", f"{step}: "), observe(_NoFallback()):
            given = [
                {name: to_place(np.copy(x), self.place) for name, x in sample.inputs.items()}
                for sample in samples
            ]
            synchronize(self.place)  # the threads may have other streams

            def call(side: int) -> Outputs | None:
                outputs = on_host(self._run_op(samples[side], given[side]))
                return outputs if _differing(alone[side], outputs) else None

            seconds = _FULL_SPEED_SECONDS if oracle.kind == LONG else 0
            results = run_together([functools.partial(call, side) for side in (0, 1)], seconds)
        for side, found in enumerate(results):
            suspects = list(filter(None, found))[:_MAX_COMPARED]
            if not suspects:
                continue
            expectation = oracle.with_other_values if side else oracle.expectation
            if expectation is None:
                return
            if side and other is None:
                try:
                    self._compare("values", expectation, alone[side])
                except Fault:  # it is wrong alone too
                    return
            for outputs in suspects:
                self._compare("threads", expectation, outputs, step)

    def _compare(
        self, check: str, expectation: Expectation, outputs: Outputs, step: str = ""
    ) -> float:
        sample = expectation.sample
        is_oracle = (self._target.device, self.variant) == ("cpu", sample.oracle)
        judge = functools.partial(expectation.deviations, outputs, analytic_only=is_oracle)
        try:
            return self._require_within(check, sample, judge, step)
        except AssertionError as error:
            raise Fault("shape", f"{step}: {error}" if step else str(error)) from None

    def _require_within(
        self, check: str, sample: Sample, judge: Callable[..., list[Deviation]], step: str = ""
    ) -> float:
        rounds = self._declared(sample).rounds_intermediates
        worst = max(judge(rounds_intermediates=rounds), key=lambda each: each.ratio, default=None)
        if worst is None or worst.ratio <= 1:
            return 0.0 if worst is None else worst.ratio
        message = f"{step}: {worst}" if step else str(worst)
        if not rounds and all(each.ratio <= 1 for each in judge(rounds_intermediates=True)):
            message += ". It would pass with rounds_intermediates=True."
        raise Fault(check, message, worst)

    def _run_op(
        self, sample: Sample, given: Mapping[str, Array], **options: Any
    ) -> dict[str, Array]:
        options |= {"place": self.place, "variant": self.variant}
        return sample.op.unpack(run_op(sample.op, **given, **sample.attrs, **options))

    def _call(
        self,
        sample: Sample,
        step: str = "",
        *,
        raising: str = "exception",
        layouts: Mapping[str, str] | None = None,
        poison: int = NAN,
        padding: int = NAN,
        **options: Any,
    ) -> Outputs:
        """Run the kernel on copies of the inputs, and check that it wrote only where it may."""
        self.announce(step)
        prefix, memory = f"{step}: " if step else "", DebugMemory(self._target, poison, padding)
        with reporting(raising, prefix):
            inputs = {name: as_c_array(x) for name, x in sample.inputs.items()}
            given = {
                name: memory.upload(name, x, (layouts or {}).get(name, CONTIGUOUS))
                for name, x in inputs.items()
            }
            with observe(_NoFallback()):
                self._latest = made = memory.run(lambda: self._run_op(sample, given, **options))
            outputs = on_host(made)
        for name, array in given.items():
            if not same_bits(memory.download(name, array), inputs[name]):
                raise Fault("inputs", f"{prefix}the kernel wrote to its input {name}")
            for output, value in made.items():
                if not sample.op.returns_view and _overlap(value, array):
                    raise Fault("inputs", f"{prefix}{output} shares memory with the input {name}")
        if damage := memory.damage():
            raise Fault("guard", prefix + damage.describe(outputs))
        return outputs


def _overlap(a: Array, b: Array) -> bool:
    on_host = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    return bool(np.may_share_memory(np.asarray(a), np.asarray(b))) if on_host else a is b
