"""The one comparison: a kernel's results against the reference's in float64, element by element."""

import cmath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import (
    Array,
    DType,
    InvalidArgumentError,
    Shape,
    TensorMeta,
    float_info,
    is_complex,
    is_inexact,
    rounded,
    to_numpy,
    unknown_name,
)
from placeops.registry.internal import Tolerance

from .oracle.ambiguity import (
    KINKED,
    SPECIAL,
    TIED,
    VALUES,
    open_to_specials,
    tied_indices,
    undefined,
)
from .oracle.inherited import Declared, Inherited, InheritedError, inherited_error
from .oracle.limits import Effort, Limits, finite_or
from .oracle.references import references_only
from .oracle.repeatability import require_repeatable
from .reports.error_map import describe_errors
from .samples import Sample, widen

STRICT = Tolerance()
_LARGE = 2**14


@dataclass(frozen=True)
class Deviation:
    """The element of one output that comes closest to its limit, or goes furthest beyond."""

    output: str
    index: tuple[int, ...]
    actual: complex
    expected: complex
    error: float
    limit: float
    ratios: Array = field(default=None, repr=False, compare=False)
    """If it is beyond its limit: every element's error over its own."""
    inherits: str = ""
    """The kernels whose errors the limit includes, if it is a composite's."""

    @property
    def ratio(self) -> float:
        """Error over limit. Above 1 is a failure."""
        return 0.0 if self.error == 0 else self.error / self.limit if self.limit else np.inf

    def __str__(self) -> str:
        actual, expected = (
            x if isinstance(x, int) else f"{x:.9g}" for x in (self.actual, self.expected)
        )
        found = f"{self.output}{list(self.index)} is {actual}, expected {expected}"
        sizes = f": error {self.error:.2g}, limit {self.limit:.2g}"
        sizes += f", which includes the errors of {self.inherits}" if self.inherits else ""
        return found + sizes if cmath.isfinite(self.expected) else found

    @property
    def pattern(self) -> str:
        """A line on how many elements are wrong, and where; empty if there is only the one."""
        is_lone = self.ratios is None or self.ratios.size < 2
        return "" if is_lone else f"\n  {describe_errors(self.output, self.ratios)}"


def worst_deviation(
    output: str,
    actual: Array,
    expected: Array,
    limit: Array,
    dtype: DType,
    exact_specials: bool = False,
) -> Deviation:
    """Compare float64 arrays. What `dtype` cannot hold must come out as NaN or infinity."""
    if expected.size == 0:
        return Deviation(output, (), 0, 0, 0, 0)
    if not (is_inexact(actual.dtype) or is_inexact(expected.dtype)):
        return _worst_integer(output, actual, expected, limit)
    with np.errstate(all="ignore"):
        limit = limit if np.isfinite(limit).all() else np.where(np.isfinite(limit), limit, 0)
        limit = np.broadcast_to(limit, expected.shape)
        error = np.asarray(np.abs(actual - expected), np.float64)
        ratio = error / limit
        if not np.isfinite(ratio).all():
            may_overflow = ~np.isfinite(rounded(np.abs(expected) + limit, dtype))
            # A NaN may stand for an infinity and the other way round, but a sign may not flip.
            agree = may_overflow & ~np.isfinite(actual) & ~(actual.real * expected.real < 0)
            if exact_specials and not is_complex(actual.dtype):
                agree &= np.isnan(actual) == np.isnan(expected)
            error = np.where(agree, 0, np.where(np.isnan(error), np.inf, error))
            ratio = np.where(error == 0, 0, error / limit)
    index = tuple(map(int, np.unravel_index(np.argmax(ratio), ratio.shape)))
    return _deviation(output, index, (actual, expected, error, limit), ratio)


def _worst_integer(output: str, actual: Array, expected: Array, limit: Array) -> Deviation:
    """Compares integers as integers, since float64 cannot tell 2^60 + 1 from 2^60."""
    low, high = (each(actual, expected).astype(np.uint64) for each in (np.minimum, np.maximum))
    with np.errstate(over="ignore"):
        error = np.asarray(high - low, np.float64)
    limit = np.broadcast_to(limit, error.shape)
    index = tuple(map(int, np.unravel_index(np.argmax(error - limit), error.shape)))
    ratio = np.where(error > limit, 1 + error - limit, 0)
    return _deviation(output, index, (actual, expected, error, limit), ratio)


def _deviation(output: str, index: Shape, arrays: Sequence[Array], ratio: Array) -> Deviation:
    actual, expected, error, limit = (array[index].item() for array in arrays)
    ratios = ratio if ratio[index] > 1 else None
    return Deviation(output, index, actual, expected, error, limit, ratios)


def repeatable_exact(sample: Sample) -> dict[str, Array]:
    """`sample.exact()`, or an error if the op is random. No built-in op is."""
    exact = sample.exact()
    if not sample.op.builtin:
        reference = f"{sample.op.name}: the reference"
        require_repeatable(reference, exact, replace(sample).exact(), sample.dtype)
    return exact


class Expectation:
    """The exact outputs of a call, and how far a sound kernel may be from them.

    `kind` is that of the call's case, and `usual` is for `Limits`.
    """

    def __init__(
        self, sample: Sample, kind: str = "", usual: Mapping[str, float] | None = None
    ) -> None:
        self.sample, self._kind = sample.canonical(), kind
        self.metas = self.sample.infer()
        self._inputs = self.sample.widened().inputs
        self.exact = repeatable_exact(self.sample)
        origin = self.sample.origin
        if origin is None and (forward := sample.op.forward):
            origin = forward_call(forward, self.sample)
        op, accuracy = self.sample.op, sample.op.accuracy
        has_hooks = accuracy.error_scale or accuracy.unique_form
        fields = dict.fromkeys(op.input_names) | (origin.exact() if origin and has_hooks else {})
        fields |= {**self._inputs, **self.sample.attrs, **self.exact}
        lists = {x: tuple(map(fields.get, members)) for x, members in op.members.items()}
        self._call = SimpleNamespace(**fields | lists)
        with np.errstate(all="ignore"), references_only():
            scales = op.spread(accuracy.error_scale(self._call) if accuracy.error_scale else {})
        self._expected = {name: self._target(name) for name, x in self.metas.items() if x}
        self.limits = Limits(
            self.sample, self.metas, self.exact, self._expected, scales, usual or {}, self._call
        )
        self._limits: dict[Any, Array] = {}
        self._inherited: dict[Inherited, InheritedError | None] = {}
        tensors = (*self.sample.inputs.values(), *self.exact.values())
        is_large = any(x is not None and x.size > _LARGE for x in tensors)
        # The full limit costs several runs of the reference, and is rarely needed.
        self._efforts = (
            list(Effort) if not op.builtin else [Effort.SIZES] * is_large + [Effort.FULL]
        )

    def _unique(self, name: str, value: Array) -> Array:
        form = self.sample.op.accuracy.unique_form.get(name)
        wide = widen(value)
        with np.errstate(all="ignore"):
            return form(self._call, wide) if form else wide

    def _target(self, name: str) -> Array:
        exact = self._unique(name, self.exact[name])
        is_residual = name in self.sample.op.accuracy.residuals
        return np.where(np.isfinite(exact), 0, exact) if is_residual else exact

    def limit(self, name: str, tolerance: Declared = STRICT, effort: Effort = Effort.FULL) -> Array:
        if isinstance(tolerance, Inherited):
            return self.limit(name, STRICT, effort) + self._inherited_limit(name, tolerance, effort)
        if (key := (name, tolerance, effort)) not in self._limits:
            self._limits[key] = self.limits.limit(*key)
        return self._limits[key]

    def inherits(self, tolerance: Declared) -> str:
        """The kernels whose errors the limit includes, in words. It is empty if there are none."""
        return str(self._inherited_error(tolerance) or "")

    def _inherited_error(self, tolerance: Declared) -> InheritedError | None:
        if not isinstance(tolerance, Inherited):
            return None
        if tolerance not in self._inherited:
            self._inherited[tolerance] = inherited_error(self.sample, tolerance.place)
        return self._inherited[tolerance]

    def _inherited_limit(self, name: str, tolerance: Declared, effort: Effort) -> Array:
        if (error := self._inherited_error(tolerance)) is None:
            return 0
        limit, meta = error.limit(name, effort), self.metas[name]
        if name in self.sample.op.accuracy.unique_form:
            limit = np.max(limit, initial=0)
        # The error is rounded with the result.
        is_rounded = meta and is_inexact(meta.dtype)
        return limit * (1 + float(float_info(meta.dtype).eps)) if meta and is_rounded else limit

    def _attempts(self, tolerance: Declared) -> Iterator[tuple[Declared, Effort]]:
        """The limits to try, from the cheapest and tightest to the full one."""
        if not isinstance(tolerance, Inherited):
            yield from ((tolerance, effort) for effort in self._efforts)
            return
        yield STRICT, self._efforts[0]
        if self._inherited_error(tolerance) is None:
            yield from ((STRICT, effort) for effort in self._efforts[1:])
        else:
            yield from ((tolerance, effort) for effort in Effort)

    def deviations(
        self, outputs: Mapping[str, Array], tolerance: Declared = STRICT, *, fully: bool = False
    ) -> list[Deviation]:
        """The worst element of each output. A wrong shape or dtype is an AssertionError.

        Unless `fully`, one that passes may have been compared with a tighter limit than its own.
        """
        found = []
        for name, value in outputs.items():
            if name not in self.metas:
                problem = unknown_name("output", name, self.metas)
                raise InvalidArgumentError(f"{self.sample.op.name}: {problem}")
            meta, value = self.metas[name], None if value is None else to_numpy(value)
            if meta != (given := None if value is None else TensorMeta.of(value)):
                raise AssertionError(f"{name} is {given}, expected {meta}")
            if meta is not None:
                actual, is_strict = self._judged(name, value, tolerance)
                own = self.limits.own_rounding(name, actual)
                for attempt in [(tolerance, Effort.FULL)] if fully else self._attempts(tolerance):
                    limit = self.limit(name, *attempt) + own
                    limit = np.where(is_strict, 0, limit) if is_strict.any() else limit
                    worst = self._worst(name, actual, limit, self._inherited_limit(name, *attempt))
                    if worst.ratio <= 1:
                        break
                else:
                    worst = replace(worst, inherits=self.inherits(tolerance))
                found.append(worst)
        return found

    def excess(self, name: str, value: Array, tolerance: Tolerance) -> tuple[Array, Array]:
        """How far each element is beyond its limit, and the size of its exact value."""
        exact, limit = self._expected[name], self.limit(name, tolerance)
        with np.errstate(all="ignore"):
            error = finite_or(np.abs(1.0 * self._judged(name, value, tolerance)[0] - exact), 0)
        return np.atleast_1d(error - limit), np.atleast_1d(np.abs(1.0 * exact))

    def _judged(self, name: str, value: Array, tolerance: Declared) -> tuple[Array, Array]:
        """The form of a result that is compared, and where it must be exact.

        Where it is one of several right ones, it is replaced by the reference's.
        """
        actual, exact, kind = self._unique(name, value), self._expected[name], self._kind
        is_open: Array = np.False_
        is_strict, is_float = is_open, is_inexact(exact.dtype)
        if name in self.sample.op.accuracy.interval and (actual != exact).any():
            own = STRICT if isinstance(tolerance, Inherited) else tolerance
            low, high = self.limits.interval(name, own)
            return np.where((low <= actual) & (actual <= high), exact, actual), is_strict
        if self.sample.op.builtin:  # which says what it gives at a tie, and lists its own values
            return actual, is_strict
        call = name, actual, exact, self._inputs, self.limits.evaluate
        with np.errstate(all="ignore"):
            if kind == SPECIAL:
                is_plain = is_float and not self.sample.is_gradient(name)
                is_open = open_to_specials(*call) if is_plain else np.True_
            elif not is_float and (actual != exact).any():
                ties = tied_indices(*call) if exact.dtype != bool else None
                is_open, is_strict = ties or (np.bool_(kind in (TIED, KINKED)), is_strict)
            elif kind == TIED or (kind == KINKED and self.sample.is_gradient(name)):
                is_open = np.isfinite(actual) | undefined(exact, self._inputs)
            elif kind in (VALUES, KINKED):
                is_open = undefined(exact, self._inputs)
        return np.where(is_open, exact, actual) if is_open.any() else actual, is_strict

    def _worst(self, name: str, actual: Array, limit: Array, inherited: Array) -> Deviation:
        """A result may leave the op's bounds only where part of its limit is `inherited`."""
        accuracy, meta = self.sample.op.accuracy, self.metas[name]
        assert meta is not None
        exact = self._expected[name]
        if name in accuracy.bounds:
            low, high = accuracy.bounds[name]
            if (outside := ((actual < low) | (actual > high)) & (inherited == 0)).any():
                exact = np.where(outside, np.clip(actual, low, high), exact)
                limit = np.where(outside, 0, limit)
        if (is_free := limit == np.inf).any():
            actual = np.where(is_free, exact, actual)
        return worst_deviation(name, actual, exact, limit, meta.dtype, accuracy.exact_specials)


def forward_call(forward: Any, grad: Sample) -> Sample | None:
    """The forward call behind a call of a grad op, if that reads all of its inputs."""
    if not set(forward.input_names) <= set(grad.op.input_names) - set(grad.op.shape_only):
        return None
    inputs = {name: array for name, array in grad.inputs.items() if name in forward.input_names}
    return Sample(forward, inputs, grad.attrs)


def require_within_limits(op: str, deviations: list[Deviation]) -> None:
    __tracebackhide__ = True
    if beyond := [f"{each}{each.pattern}" for each in deviations if each.ratio > 1]:
        raise AssertionError(f"{op}: " + "\n".join(beyond))


def assert_matches(
    sample: Sample,
    outputs: Mapping[str, Array],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    precision: str | None = None,
    rounds_intermediates: bool = False,
) -> None:
    """Assert that outputs, from any place or library, are right for this call.

    The keywords declare an error, as those of `register_kernel` do.
    """
    __tracebackhide__ = True
    if not outputs:
        raise AssertionError(f"{sample.op.name}: there are no outputs to compare")
    tolerance = Tolerance(
        rtol=rtol, atol=atol, precision=precision, rounds_intermediates=rounds_intermediates
    )
    require_within_limits(sample.op.name, Expectation(sample).deviations(outputs, tolerance))
