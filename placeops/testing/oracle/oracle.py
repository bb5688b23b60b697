"""What is known of one call without the device. Every variant of a kernel shares it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from placeops.registry import is_inexact, listed
from placeops.registry.internal import cached_property

from ..compare import Expectation
from ..samples import Sample, gradient_sample
from .differences import FiniteDifferences

SMOOTH = ("ordinary", "ragged")
RECORDED, LONG, DERIVED = "recorded", "long", "derived"
_MAX_COMBINATIONS = 64


@dataclass
class Oracle:
    sample: Sample
    kind: str
    """The kind of case, which decides the trials that it gets."""
    usual: Mapping[str, float] = field(default_factory=dict)
    """See `Limits`."""
    layouts: Mapping[str, str] = field(default_factory=dict)
    """The inputs that are not contiguous and aligned, and what they are instead."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Oracle, (self.sample, self.kind, self.usual, self.layouts)

    def __str__(self) -> str:
        tensors = (f"{name} {x.dtype}{list(x.shape)}" for name, x in self.sample.inputs.items())
        attrs = (f"{name}={value!r}" for name, value in self.sample.attrs.items())
        layouts = (f", with {name} {each}" for name, each in self.layouts.items())
        return listed([*tensors, *attrs]) + "".join(layouts)

    def _expectation(self, sample: Sample) -> Expectation:
        return Expectation(sample, self.kind, self.usual)

    @cached_property
    def expectation(self) -> Expectation:
        return self._expectation(self.sample)

    @cached_property
    def differences(self) -> FiniteDifferences | None:
        applies = self.kind in SMOOTH and self.sample.origin is not None
        return FiniteDifferences(self.expectation) if applies else None

    @cached_property
    def other_sample(self) -> Sample:
        """A call of the same signature, with other values."""
        sample, origin = self.sample, self.sample.origin
        if origin is None:
            return sample.with_other_values()
        saved = origin.op.input_names + origin.op.output_names
        cotangents = {name: x for name, x in sample.inputs.items() if name not in saved}
        return gradient_sample(sample.op, origin.with_other_values(), cotangents)

    @cached_property
    def with_other_values(self) -> Expectation | None:
        try:
            return self._expectation(self.other_sample)
        except Exception:  # they are outside the op's domain
            return None

    @cached_property
    def with_inputs_absent(self) -> list[Expectation]:
        """The call with each combination of its optional inputs left out, the full call first."""
        slots, inputs = self.sample.op.inputs, self.sample.inputs
        optional = [slot.name for slot in slots if slot.optional and slot.name in inputs]
        reduced = (self._expectation(self.sample.without(names)) for names in subsets(optional))
        return [self.expectation, *reduced]

    def typical_scales(self) -> dict[str, float]:
        """The `usual` of the cases that are derived from this one."""
        if self.sample.op.builtin or self.sample.op.accuracy.error_scale:
            return {}
        metas, limits = self.expectation.metas, self.expectation.limits
        return {x: limits.typical_scale(x) for x, y in metas.items() if y and is_inexact(y.dtype)}


def subsets(names: list[str]) -> Iterator[tuple[str, ...]]:
    """The non-empty subsets of the names, the small ones first."""
    sized = (itertools.combinations(names, size) for size in range(1, len(names) + 1))
    return itertools.islice(itertools.chain.from_iterable(sized), _MAX_COMBINATIONS)
