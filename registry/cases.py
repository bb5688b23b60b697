"""What an op says about testing itself: its cases, and how its results are judged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from types import SimpleNamespace
from typing import Any, TypeAlias

from .dtypes import DType
from .meta import Array

Recipe: TypeAlias = Callable[[Any, DType], Array]
"""Makes one input from a seeded `numpy.random.Generator` and the dtype that it will be given."""

CASE_KINDS = ("ordinary", "ragged", "hard", "empty", "invalid")


@dataclass(frozen=True, eq=False)
class Case:
    """A named call. An input is a recipe, a nested list, or an array that keeps its dtype."""

    name: str
    kind: str
    arguments: Mapping[str, Any]
    _: KW_ONLY
    dtypes: tuple[str, ...] | None = None
    error: str = ""
    """For an invalid case: words that the error message must hold."""
    inherited: bool = True
    """Whether the grad op gets this case too."""

    def only(self, *dtypes: str) -> "Case":
        """This case, for these dtypes alone."""
        return replace(self, dtypes=dtypes)

    def forward_only(self) -> "Case":
        """This case, which the grad op will not inherit."""
        return replace(self, inherited=False)


@dataclass(frozen=True)
class Accuracy:
    """How a checker judges an op. Each hook gets the call, with a field for each of its
    attributes, float64 inputs and exact outputs (for a grad op, the forward outputs too).

    `error_scale(call)` maps output names to the size of the terms that form each element.
    Rounding error is proportional to that, not to a result in which those terms have cancelled.
    Without it, each element's scale is how far rounding the inputs moves it.

    `unique_form[name](call, value)` turns an output that has many right values into an array
    that has one, which is compared in its place. For an output named in `residuals` that
    value is 0, so the kernel is not charged with the reference's own residual.

    `interval[name](call, error)` is for an output that is rounded to steps, as a quantizer's is. It
    gives the two ends of what that may be, if the arithmetic before the rounding has this relative
    error. They differ only next to a tie, and elsewhere the output must be exact.

    With `exact_specials`, a NaN may not stand for an infinity, nor the other way round.

    `bounds[name]` is a closed interval that an output may not leave, even by a rounding error.
    """

    error_scale: Callable[[SimpleNamespace], Mapping[str, Array]] | None = None
    _: KW_ONLY
    unique_form: Mapping[str, Callable[[SimpleNamespace, Array], Array]] = field(
        default_factory=dict
    )
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    interval: Mapping[str, Callable[[SimpleNamespace, float], Sequence[Array]]] = field(
        default_factory=dict
    )
    exact_specials: bool = False
    residuals: tuple[str, ...] = ()
