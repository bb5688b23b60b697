"""The trial of a function: how it is called, and what it may decline."""

import contextlib
import ctypes
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from placeops.libraries import LibraryBackend
from placeops.registry import Array, is_float, listed, rounded
from placeops.registry.internal import Tolerance

from ..cases.lengths import repeated
from ..cases.work import work_of
from ..compare import Expectation
from ..oracle.ambiguity import SPECIAL
from ..oracle.oracle import Oracle
from ..runners.jobs import Job
from ..runners.runner import Runner
from ..samples import Sample
from ..trials.fault import Declined, Fault
from ..trials.memory import DebugMemory
from ..trials.replays import Outputs
from ..trials.trial import Trial
from .example import Example, download
from .signature import Probe, probe

_DECLINING = "\n  to decline an input, raise NotImplementedError or AssertionError, or use skip="
_OTHER_VALUES = (
    "\n  it takes other values of these shapes, and may decline only a shape, a layout or a scalar;"
    "\n  name a case that is outside its domain in skip="
)
_REMEDIES = {
    "inputs": "if it may, name that in writes=",
    "threads": "if only one thread ever calls it, name threads in skip=",
}
_NEEDS_CONTIGUOUS = re.compile(r"must (be|have flags).{0,12}contiguous", re.IGNORECASE)
"""The refusals of TORCH_CHECK and of NumPy's ndpointer, which cannot choose their exception."""


@dataclass(frozen=True)
class Subject:
    """A function with its example, and what it declares."""

    example: Example
    tolerance: Tolerance
    deterministic: bool


class FunctionTrial(Trial):
    def __init__(self, subject: Subject, announce: Callable[[str], None]) -> None:
        self._subject, self._example = subject, subject.example
        library, self.writes = subject.example.library, subject.example.writes
        super().__init__(LibraryBackend(library.name, library), library.index, announce)
        self._has_answered = False

    def tolerance(self, sample: Sample) -> Tolerance:
        return self._subject.tolerance

    def is_deterministic(self, sample: Sample) -> bool:
        return self._subject.deterministic

    def is_raced(self, oracle: Oracle) -> bool:
        return self._example.is_raced

    def invoke(self, sample: Sample, given: Mapping[str, Array], **options: Any) -> Outputs:
        results = self._example.call(self._example.function, given, sample.attrs)
        if self._example.wrt and not results.tracked and len(given) > len(self._example.libraries):
            raise Fault("gradient", "no result requires grad, though the reference's does")
        self._has_answered = True
        return results.results

    def to_host(self, array: Array) -> Array:
        return download("a result", array)

    def upload(self, memory: DebugMemory, name: str, sample: Sample, layout: str) -> Array:
        example, values = self._example, sample.inputs[name]
        values = memory.poisoned(values.shape, values.dtype) if name in example.blank else values
        if example.libraries.get(name, example.library) != example.library:
            return example.upload(name, values, layout)
        return memory.upload(name, values, layout, example.orders.get(name, ()))

    def run(self, oracle: Oracle) -> float:
        try:
            return super().run(oracle)
        except Fault as fault:
            error = fault.__cause__
            if (
                fault.check == "values"
                and fault.worst
                and oracle.sample.is_gradient(fault.worst.output)
            ):
                fault.check = "gradient"
            elif fault.check in _REMEDIES:
                fault.args = (f"{fault}\n  {_REMEDIES[fault.check]}",)
            elif fault.check == "exception" and not self._is_the_example(oracle):
                if oracle.layouts and _NEEDS_CONTIGUOUS.search(str(error)):
                    raise Declined(str(fault)) from None
                is_refusal = isinstance(error, NotImplementedError | AssertionError)
                if is_refusal and not self._has_answered and self._may_decline(oracle):
                    raise Declined(str(fault)) from None
                is_guard = not is_refusal and isinstance(
                    error, ValueError | RuntimeError | ctypes.ArgumentError
                )
                fault.args = (str(fault) + _OTHER_VALUES * is_refusal + _DECLINING * is_guard,)
            raise

    def _compare(
        self, check: str, expectation: Expectation, outputs: Outputs, step: str = ""
    ) -> float:
        shared = {name: x for name, x in outputs.items() if name in expectation.metas}
        ratio = super()._compare(check, expectation, shared, step)
        if outputs.keys() != expectation.metas.keys():
            given, wanted = listed(outputs), listed(expectation.metas)
            raise Fault("shape", f"the function gives {given}, and the reference {wanted}")
        return ratio

    def _is_the_example(self, oracle: Oracle) -> bool:
        sample, given = oracle.sample, self._example.sample
        is_same = all(
            np.array_equal(sample.inputs[k], x, is_float(x.dtype)) for k, x in given.inputs.items()
        )
        return is_same and sample.attrs == given.attrs and not oracle.layouts

    def _may_decline(self, oracle: Oracle) -> bool:
        """It may, if there is no finite answer, or if it takes no values at all in this form."""
        example, sample = self._example, oracle.sample
        if oracle.kind == SPECIAL or (_is_in_range(example.sample) and not _is_in_range(sample)):
            return True
        own = {k: repeated(x, sample.inputs[k].shape) for k, x in example.sample.inputs.items()}
        is_resized = any(x is not example.sample.inputs[name] for name, x in own.items())
        zeros = {name: np.zeros_like(x) for name, x in sample.inputs.items()}
        for values in (own, zeros):
            floats = {name: values[name] for name in example.floats}
            # The example's indices may be out of range in other shapes.
            for changed in (floats, floats if is_resized and values is own else values):
                with contextlib.suppress(Fault):
                    self._call(replace(sample, inputs={**sample.inputs, **changed}))
                if self._has_answered:
                    return False
        return True


def _is_in_range(sample: Sample) -> bool:
    """Is every result finite, once it is rounded to its own dtype?"""
    pairs = zip(sample.exact().values(), sample.infer().values(), strict=True)
    return all(meta and np.isfinite(rounded(x, meta.dtype)).all() for x, meta in pairs)


class FunctionRunner(Runner):
    """All that calls the function, so that a child process can do it."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(str(subject.example.library))
        self._subject, self._example = subject, subject.example

    def trial(self, job: Job) -> Trial:
        return FunctionTrial(self._subject, self.announce)

    def probe(self, job: Job) -> Probe | None:
        return probe(self._example, self._example.function, self._example.sample)

    def work(self, job: Job, sample: Sample) -> int:
        with contextlib.suppress(Exception):  # a case will find it
            return work_of(lambda: self._example.run(self._example.function, sample))
        return 0
