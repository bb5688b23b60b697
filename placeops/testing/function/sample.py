"""A call of a function, in the form that the checker's engine takes."""

import weakref
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from placeops.libraries import Named
from placeops.registry import Array, DType, TensorMeta, is_float, rounded
from placeops.registry.internal import cached_property

from ..samples import Sample, widen

if TYPE_CHECKING:
    from .example import Example

GRAD, COTANGENT = ".grad", ".cotangent"

_examples: "weakref.WeakValueDictionary[int, Example]" = weakref.WeakValueDictionary()
"""By id, which is the same in a forked child."""


class Outcome(NamedTuple):
    results: dict[str, Any]
    """The outputs, and then the gradients."""
    cotangents: dict[str, Array]
    """Those that had to be drawn, on the host."""
    tracked: set[str]
    """The outputs that autograd follows."""


@dataclass(frozen=True)
class FunctionSample(Sample):
    """A call of a function. Its attributes are the scalar arguments, and its results include the
    gradients. The reference says what InferShape would."""

    example: "Example" = field(kw_only=True)

    def __post_init__(self) -> None:
        _examples[id(self.example)] = self.example

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (id(self.example), self.inputs, self.attrs, vars(self).get("_outcome"))

    @cached_property
    def _outcome(self) -> Outcome:
        return self.example.run(self.example.reference, self.widened())

    @property
    def dtype(self) -> DType:
        return self.example.dtype

    def widened(self) -> "FunctionSample":
        return replace(self, inputs={name: widen(x) for name, x in self.inputs.items()})

    def exact(self) -> dict[str, Array]:
        return self._outcome.results

    def infer(self) -> dict[str, TensorMeta | None]:
        dtypes = self.example.result_dtypes
        return {k: TensorMeta(x.shape, dtypes.get(k, x.dtype)) for k, x in self.exact().items()}

    def is_gradient(self, output: str) -> bool:
        return output.endswith(GRAD)

    def canonical(self) -> "FunctionSample":
        """The call with its cotangents, and with each blank argument in its result's shape."""
        example, outcome, inputs = self.example, self._outcome, dict(self.inputs)
        for name in example.blank.intersection(example.returned_instead):
            inputs[name] = np.zeros(outcome.results[name].shape, inputs[name].dtype)
        known = outcome._replace(cotangents={})
        return _restored(id(example), inputs | outcome.cotangents, self.attrs, known)

    def with_other_values(self) -> "FunctionSample":
        """Also scaled, which a cached maximum would not survive. A buffer may be a fixed table."""
        example, inputs = self.example, dict(super().with_other_values().inputs)
        for name in example.floats:
            x = widen(inputs[name])
            is_whole = is_float(x.dtype) and (x == np.rint(x)).all() and name not in example.state
            inputs[name] = inputs[name] if is_whole else rounded(x * 0.75, inputs[name].dtype)
        kept = {name: self.inputs[name] for name in example.constants | example.buffers}
        return replace(self, inputs=inputs | kept)


def _restored(key: int, inputs: Named, attrs: Any, outcome: Outcome | None) -> FunctionSample:
    sample = replace(_examples[key].sample, inputs=inputs, attrs=attrs)
    vars(sample).update({} if outcome is None else {"_outcome": outcome})
    return sample
