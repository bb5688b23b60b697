"""Everything that is checked of any kernel on one call, be it registered or a plain function."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from placeops.registry import Array, Backend, listed
from placeops.registry.internal import Tolerance, as_c_array

from ..compare import Deviation, Expectation
from ..oracle.advice import advice
from ..oracle.inherited import Declared
from ..oracle.oracle import LONG, RECORDED, SMOOTH, Oracle
from ..samples import Sample
from .fault import Fault, reporting
from .memory import LARGE, NAN, DebugMemory, has_hook, same_bits
from .replays import Outputs
from .strides import CONTIGUOUS
from .threads import run_together

_MAX_COMPARED = 4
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


def differing(a: Outputs, b: Outputs) -> list[str]:
    return [name for name in a if not same_bits(a[name], b.get(name))]


def is_midsized(oracle: Oracle, least: int = 0) -> bool:
    tensors = (*oracle.sample.inputs.values(), *oracle.expectation.exact.values())
    size = max((x.size for x in tensors if x is not None), default=0)
    return oracle.kind == LONG and least <= size <= _MIDSIZED_ELEMENTS


class Trial(ABC):
    """The checks. A subclass says what the kernel declares, and how it is called."""

    writes: Collection[str] = ()
    """The inputs that the kernel may write to."""

    def __init__(self, backend: Backend, index: int, announce: Callable[[str], None]) -> None:
        """`announce` is called before each step starts, in case the kernel kills the process."""
        self.backend, self.index, self.announce = backend, index, announce
        self.advises = True
        """Whether a failure says which declaration would pass it, which takes time."""
        self._layouts: Mapping[str, str] = {}
        self._latest: tuple[dict[str, Array], dict[str, Array]] = {}, {}
        """The last call's inputs and outputs, on the device."""

    @abstractmethod
    def tolerance(self, sample: Sample) -> Declared: ...

    @abstractmethod
    def is_deterministic(self, sample: Sample) -> bool: ...

    @abstractmethod
    def is_raced(self, oracle: Oracle) -> bool:
        """May two threads call it at once?"""

    @abstractmethod
    def invoke(self, sample: Sample, given: Mapping[str, Array], **options: Any) -> Outputs:
        """Calls the kernel on the device's arrays, and returns its outputs as they are."""

    @abstractmethod
    def to_host(self, array: Array) -> Array:
        """A copy."""

    def upload(self, memory: DebugMemory, name: str, sample: Sample, layout: str) -> Array:
        return memory.upload(name, as_c_array(sample.inputs[name]), layout)

    def advice(self, expectation: Expectation, outputs: Outputs) -> str:
        """A sentence on what a kernel that gave these outputs could declare."""
        tolerance = self.tolerance(expectation.sample)
        assert isinstance(tolerance, Tolerance)
        return advice(expectation, outputs, tolerance)

    def run(self, oracle: Oracle) -> float:
        """Returns the worst error over its limit, or raises the first Fault, or Declined."""
        return self._run(oracle)[0]

    def _run(self, oracle: Oracle) -> tuple[float, list[tuple[Expectation, Outputs]]]:
        """The worst error over its limit, and each set of values that passed."""
        sample, self._layouts = oracle.sample, oracle.layouts
        outputs, (_, made) = self._call(sample), self._latest
        with self._blaming_memory(sample, outputs):
            ratio = self._compare("values", oracle.expectation, outputs)
        if oracle.differences is not None:
            slopes = oracle.differences.deviations(outputs, self.tolerance(sample))
            if (worst := _worst_of(slopes)) and worst.ratio > 1:
                raise Fault("differences", str(worst), worst)
            ratio = max(ratio, worst.ratio if worst else 0)
        self._repeat(oracle, outputs)
        passed = [(oracle.expectation, outputs)]
        # Without its forward call, a grad op's saved inputs would not fit other values.
        can_vary = oracle.kind in (*SMOOTH, RECORDED) and (sample.origin or not sample.op.forward)
        if can_vary and (other := oracle.with_other_values):
            passed.append((other, self._on_other_values(oracle, other, outputs, made)))
        may_overlap = oracle.kind == "ordinary" or is_midsized(oracle, _RACING_ELEMENTS)
        if may_overlap and self.is_raced(oracle):
            self._in_two_threads(oracle, *(each for _, each in passed))
        return ratio, passed

    def _on_other_values(
        self, oracle: Oracle, other: Expectation, first: Outputs, made: Outputs
    ) -> Outputs:
        """Finds what a kernel keeps between calls. The first one `made` its outputs there."""
        step = "on other values of the same shapes"
        outputs, (given, _) = self._call(other.sample, step), self._latest
        self._compare("state", other, outputs, step)
        if overwritten := differing(first, self._on_host(made)):
            raise Fault("state", f"a later call overwrote {overwritten[0]}")
        is_mutable = all(hasattr(x, "__setitem__") for x in given.values())
        if is_mutable and _rewrite(given, self._uploaded(oracle.sample)):
            self.announce(step := "on the same arrays, after their values changed in place")
            with reporting("state", f"{step}: "):
                again = self._on_host(self.invoke(oracle.sample, given))
            if differing(first, again):
                self._compare("state", oracle.expectation, again, step)
        return outputs

    def _uploaded(self, sample: Sample) -> dict[str, Array]:
        memory = DebugMemory(self.backend, self.index)
        return {name: self.upload(memory, name, sample, CONTIGUOUS) for name in sample.inputs}

    def _repeat(self, oracle: Oracle, outputs: Outputs) -> None:
        """Repeats the call, with other bytes in the memory that the kernel must not read."""
        sample, step = oracle.sample, "repeating the call"
        again = self._call(sample, step, poison=LARGE, padding=LARGE)
        if not (names := differing(outputs, again)):
            return
        deterministic, problem = self.is_deterministic(sample), step
        if deterministic:
            problem = f"the same call gave other bits in {listed(names)}"
            self.advises = False  # it fails now, whatever its tolerance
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
                if has_hook(self.backend, hook) and (names := self._moved(sample, outputs, fill)):
                    raise Fault(check, f"{listed(names)} {cause}: {fault}", fault.worst) from None
            raise

    def _moved(self, sample: Sample, outputs: Outputs, fill: dict[str, Any]) -> list[str]:
        """The outputs that change with this fill, and not by chance."""
        try:
            one, two, control = (self._call(sample, **each) for each in (fill, fill, {}))
        except Fault:
            return []
        results = outputs, one, two, control
        if differing(one, two) or differing(outputs, control):  # then only NaN can be followed
            outputs, one, two, control = (
                {name: None if x is None else np.asarray(x != x) for name, x in each.items()}
                for each in results
            )
        is_steady = not (differing(one, two) or differing(outputs, control))
        return differing(outputs, one) if is_steady else []

    def _in_two_threads(
        self, oracle: Oracle, passed: Outputs, other: Outputs | None = None
    ) -> None:
        """Runs two calls at once. Each must give what it gave alone, or stay within the limits."""
        step = "called from two threads at once, which may share scratch memory"
        try:
            samples = oracle.sample, oracle.other_sample
            alone = passed, other or self._call(samples[1], "on other values of the same shapes")
        except Exception:  # the other values are outside the op's domain
            return

        def call(side: int) -> Outputs | None:
            arrays = self._uploaded(samples[side]) if self.writes else given[side]
            outputs = self._on_host(self.invoke(samples[side], arrays))
            return outputs if differing(alone[side], outputs) else None

        self.announce(step)
        with reporting("threads", f"{step}: "):
            given = [self._uploaded(each) for each in samples]
            self.backend.synchronize(self.index)  # the threads may have other streams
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
        prefix, tolerance = f"{step}: " if step else "", self.tolerance(expectation.sample)
        try:
            worst = _worst_of(expectation.deviations(outputs, tolerance))
        except AssertionError as error:
            raise Fault("shape", f"{prefix}{error}") from None
        if worst is None or worst.ratio <= 1:
            return 0.0 if worst is None else worst.ratio
        hint = f"\n  {self.advice(expectation, outputs)}" if self.advises else ""
        raise Fault(check, f"{prefix}{worst}{worst.pattern}{hint}", worst)

    def _on_host(self, made: Outputs) -> Outputs:
        return {name: None if x is None else self.to_host(x) for name, x in made.items()}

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
        prefix, layouts = f"{step}: " if step else "", layouts or self._layouts
        memory = DebugMemory(self.backend, self.index, poison, padding)
        with reporting(raising, prefix):
            given = {
                name: self.upload(memory, name, sample, layouts.get(name, CONTIGUOUS))
                for name in sample.inputs
            }
            made = memory.run(lambda: self.invoke(sample, given, **options))
            self._latest, outputs = (given, made), self._on_host(made)
        for name, array in given.items():
            after = memory.download(name, array, self.to_host)
            if name not in self.writes and not same_bits(after, as_c_array(sample.inputs[name])):
                spare = DebugMemory(self.backend, self.index)
                copy = self.upload(spare, name, sample, CONTIGUOUS)
                if same_bits(
                    spare.download(name, copy, self.to_host), as_c_array(sample.inputs[name])
                ):
                    raise Fault("inputs", f"{prefix}the kernel wrote to its input {name}")
                raise Fault("inputs", f"{prefix}a copy to the device and back changes {name}")
            for output, value in made.items():
                if not sample.op.returns_view and _overlap(value, array):
                    raise Fault("inputs", f"{prefix}{output} shares memory with the input {name}")
        if damage := memory.damage():
            raise Fault("guard", prefix + damage.describe(outputs))
        return outputs


def _worst_of(deviations: list[Deviation]) -> Deviation | None:
    return max(deviations, key=lambda each: each.ratio, default=None)


def _rewrite(arrays: Outputs, values: Outputs) -> bool:
    """Gives arrays other values in place, as an optimizer's step does, if their type allows."""
    try:
        for name, x in arrays.items():
            (x.detach() if hasattr(x, "detach") else x)[...] = values[name]
    except Exception:
        return False
    return True


def _overlap(a: Array, b: Array) -> bool:
    on_host = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    return bool(np.may_share_memory(np.asarray(a), np.asarray(b))) if on_host else a is b
