"""The one comparison: a result against float64, within a limit derived from dtype and input.

For each element, with eps the machine epsilon of the arithmetic (float32 for 16-bit input):

    limit = half a unit in the output's last place
          + max(8 eps * the op's error scale, 4 * the reference's error in the same precision)

The second term of the maximum may be at most 4 times the first. An op that declares no error scale
gets one from `sensitivity`. Integers must be equal, unless such an op makes them from floats.
"""

import cmath
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.opdefs.casekit import distinct_terms, summation_growth
from placeops.registry import (
    Array,
    DType,
    InvalidArgumentError,
    NotFoundError,
    TensorMeta,
    compute_dtype,
    float_info,
    is_inexact,
    rounded,
    to_numpy,
    unknown_name,
)
from placeops.registry.internal import cached_property

from .oracle.references import references_only
from .oracle.repeatability import require_repeatable
from .oracle.sensitivity import integer_steps, sensitivity
from .samples import Sample, widen

ROUNDINGS = 8
"""A short formula rounds about this many times on the way to each term."""
HEADROOM = 4
"""How much worse than the reference another sound order of operations may do."""
NARROW_ROUNDINGS = 2
"""The allowance for `rounds_intermediates`, in eps of the input's dtype: four half units."""
_LARGE = 2**14
_NEAR_OVERFLOW = 2.0**992
"""Above this, a result times the growth of its sum may overflow float64."""


@dataclass(frozen=True)
class Deviation:
    """The element of one output that comes closest to its limit, or goes furthest beyond."""

    output: str
    index: tuple[int, ...]
    actual: complex
    expected: complex
    error: float
    limit: float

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
        return found + sizes if cmath.isfinite(self.expected) else found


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
            if exact_specials and actual.dtype.kind != "c":
                agree &= np.isnan(actual) == np.isnan(expected)
            error = np.where(agree, 0, np.where(np.isnan(error), np.inf, error))
            ratio = np.where(error == 0, 0, error / limit)
    index = tuple(map(int, np.unravel_index(np.argmax(ratio), ratio.shape)))
    values = (array[index].item() for array in (actual, expected, error, limit))
    return Deviation(output, index, *values)


def _worst_integer(output: str, actual: Array, expected: Array, limit: Array) -> Deviation:
    """Compares integers as integers, since float64 cannot tell 2^60 + 1 from 2^60."""
    low, high = (each(actual, expected).astype(np.uint64) for each in (np.minimum, np.maximum))
    with np.errstate(over="ignore"):
        error = np.asarray(high - low, np.float64)
    limit = np.broadcast_to(limit, error.shape)
    index = tuple(map(int, np.unravel_index(np.argmax(error - limit), error.shape)))
    return Deviation(output, index, *(x[index].item() for x in (actual, expected, error, limit)))


def repeatable_exact(sample: Sample) -> dict[str, Array]:
    """`sample.exact()`, or an error if the op is random. No built-in op is."""
    exact = sample.exact()
    if not sample.op.builtin:
        reference = f"{sample.op.name}: the reference"
        require_repeatable(reference, exact, sample.exact(), sample.dtype)
    return exact


class Expectation:
    """The exact outputs of a call, and how far a sound kernel may be from them."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample.canonical()
        self.metas = self.sample.infer()
        self._wide = self.sample.widened()
        self.exact = repeatable_exact(self.sample)
        origin = self.sample.origin
        if origin is None and (forward := sample.op.forward):
            origin = forward_call(forward, self.sample)
        op, accuracy = self.sample.op, sample.op.accuracy
        has_hooks = accuracy.error_scale or accuracy.unique_form
        fields = dict.fromkeys(op.input_names) | (origin.exact() if origin and has_hooks else {})
        fields |= {**self._wide.inputs, **self.sample.attrs, **self.exact}
        lists = {x: tuple(map(fields.get, members)) for x, members in op.members.items()}
        self._call = SimpleNamespace(**fields | lists)
        with np.errstate(all="ignore"), references_only():
            scales = accuracy.error_scale(self._call) if accuracy.error_scale else {}
        self._scales, self._limits = op.spread(scales), dict[Any, Array]()
        tensors = (*self.sample.inputs.values(), *self.exact.values())
        self._is_large = any(x is not None and x.size > _LARGE for x in tensors)

    def _evaluate(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return replace(self._wide, inputs=inputs).exact()

    @cached_property
    def _sensitivity(self) -> dict[str, Array]:
        return sensitivity(self._evaluate, self._wide.inputs, self.exact)

    def _unique(self, name: str, value: Array) -> Array:
        form = self.sample.op.accuracy.unique_form.get(name)
        wide = widen(value)
        with np.errstate(all="ignore"):
            return form(self._call, wide) if form else wide

    def _expected(self, name: str) -> Array:
        exact = self._unique(name, self.exact[name])
        is_residual = name in self.sample.op.accuracy.residuals
        return np.where(np.isfinite(exact), 0, exact) if is_residual else exact

    @cached_property
    def _same_precision(self) -> dict[str, Array]:
        try:
            with references_only():
                return self.sample.run(place="cpu", variant=self.sample.oracle)
        except NotFoundError:  # the op has a reference only in float64
            return self.exact

    def _growth(self, name: str) -> float:
        """The error growth of the longest sequential sum, for an op with no error scale."""
        growth = 1.0
        for x in self._wide.inputs.values():
            if is_inexact(x.dtype) and x.ndim:
                per_output = x.size // max(self.exact[name].size, 1)
                axis = int(np.argmax(x.shape)) if max(x.shape) >= per_output else None
                terms = max(*x.shape, per_output)
                growth = max(growth, summation_growth(terms, distinct_terms(x, axis)))
        return growth

    def limit(
        self,
        name: str,
        *,
        analytic_only: bool = False,
        rounds_intermediates: bool = False,
        least: bool = False,
    ) -> Array:
        """The largest error allowed in each element of an output.

        Judge the reference itself with `analytic_only`, or it would set its own limit.
        `least` gives a lower bound, which takes no further run of the reference.
        """
        key = name, analytic_only and not (least and name in self._scales), least
        with np.errstate(all="ignore"):
            if key not in self._limits:
                self._limits[key] = self._limit(*key)
            if rounds_intermediates and not least:
                return self._limits[key] + self._narrow_rounding(name)
        return self._limits[key]

    def _limit(self, name: str, analytic_only: bool, least: bool) -> Array:
        meta, exact = self.metas[name], self._expected(name)
        assert meta is not None
        is_declared = name in self._scales
        if not is_inexact(meta.dtype):
            if is_declared or least or meta.dtype == bool:
                return np.zeros(())
            return self._integer_steps(name, compute_dtype(self.sample.dtype))
        stored, working = float_info(meta.dtype), np.finfo(compute_dtype(meta.dtype))
        sizes = _finite_or(np.abs(exact), 0)
        if is_declared:
            scale = np.asarray(self._scales[name], np.float64)
        elif name in self.sample.op.accuracy.unique_form:
            scale = sizes.max(initial=0)
        else:
            scale = sizes if least else self._sensitivity[name] * self._growth(name)
            # Nothing vouches for a reference's own formula, which may cancel where another
            # does not, so it is held only to the largest of its results.
            scale = np.maximum(scale, sizes.max(initial=0)) if analytic_only else scale
        overflowed = (sizes > _NEAR_OVERFLOW) & ~np.isfinite(scale)
        # An infinite input can make the scale of a finite element infinite or NaN.
        scale = _finite_or(scale, sizes)
        # Devices may flush numbers below the smallest normal of their arithmetic to zero.
        floor = max(float(working.tiny), float(stored.smallest_subnormal) / 2)
        rounding = sizes * (float(stored.eps) / 2) + floor
        arithmetic = ROUNDINGS * float(working.eps) * scale
        if overflowed.any():  # the growth fits once it is multiplied by eps
            arithmetic = np.where(overflowed, arithmetic * self._growth(name), arithmetic)
        if not (analytic_only or least):
            seen = np.abs(self._unique(name, self._same_precision[name]) - exact) - rounding
            # Per unit of scale, so that one ill-conditioned element loosens no other.
            seen = seen / scale
            allowed = HEADROOM * seen[np.isfinite(seen)].max(initial=0) * scale
            # Where the op knows its error scale, a reference far beyond it is simply wrong.
            worst = HEADROOM * (seen * scale)[np.isfinite(seen)].max(initial=0)
            ceiling = HEADROOM * arithmetic if is_declared else np.maximum(arithmetic, worst)
            arithmetic = np.clip(allowed, arithmetic, ceiling)
        return rounding + arithmetic

    def _integer_steps(self, name: str, arithmetic: DType) -> Array:
        if not is_inexact(arithmetic):
            return np.zeros(())
        eps = float(float_info(arithmetic).eps)
        return integer_steps(self._evaluate, self._wide.inputs, self.exact, eps)[name]

    def _narrow_rounding(self, name: str) -> Array:
        """The further error allowed for rounding intermediates to a 16-bit input's dtype."""
        dtype, exact = self.sample.dtype, self.exact[name]
        if compute_dtype(dtype) == dtype or name in self.sample.op.accuracy.unique_form:
            return 0
        if not is_inexact(exact.dtype):
            is_exact = name in self._scales or exact.dtype == bool
            return 0 if is_exact else self._integer_steps(name, dtype)
        # A declared scale also counts the growth of a float32 sum, which is not rounded so. But it
        # knows of terms that cancel whatever the input, as in 1 + erf; those are of typical size.
        scale, info = _finite_or(self._sensitivity[name], 0), float_info(dtype)
        if name in self._scales and exact.size:
            typical = (_finite_or(np.abs(exact), 0) / exact.size).sum()
            scale = np.fmin(self._scales[name], scale + typical)
        # A subnormal intermediate loses more, and may then be scaled up.
        return NARROW_ROUNDINGS * float(info.eps) * (scale + (scale > 0) * 4 * float(info.tiny))

    def deviations(
        self,
        outputs: Mapping[str, Array],
        *,
        analytic_only: bool = False,
        rounds_intermediates: bool = False,
    ) -> list[Deviation]:
        """The worst element of each output. A wrong shape or dtype is an AssertionError."""
        found, kind = (
            [],
            {"analytic_only": analytic_only, "rounds_intermediates": rounds_intermediates},
        )
        for name, value in outputs.items():
            if name not in self.metas:
                problem = unknown_name("output", name, self.metas)
                raise InvalidArgumentError(f"{self.sample.op.name}: {problem}")
            meta, value = self.metas[name], None if value is None else to_numpy(value)
            if meta != (given := None if value is None else TensorMeta.of(value)):
                raise AssertionError(f"{name} is {given}, expected {meta}")
            if meta is not None:
                actual = self._unique(name, value)
                # The full limit costs several runs of the reference, and is rarely needed.
                for least in (True, False) if self._is_large else (False,):
                    worst = self._worst(name, actual, self.limit(name, **kind, least=least))
                    if worst.ratio <= 1:
                        break
                found.append(worst)
        return found

    def _worst(self, name: str, actual: Array, limit: Array) -> Deviation:
        accuracy, meta = self.sample.op.accuracy, self.metas[name]
        assert meta is not None
        exact = self._expected(name)
        if name in accuracy.bounds:
            low, high = accuracy.bounds[name]
            if (outside := (actual < low) | (actual > high)).any():
                exact = np.where(outside, np.clip(actual, low, high), exact)
                limit = np.where(outside, 0, limit)
        return worst_deviation(name, actual, exact, limit, meta.dtype, accuracy.exact_specials)


def _finite_or(values: Array, other: Array) -> Array:
    finite = np.isfinite(values)
    return values if finite.all() else np.where(finite, values, other)


def forward_call(forward: Any, grad: Sample) -> Sample | None:
    """The forward call behind a call of a grad op, if that reads all of its inputs."""
    if not set(forward.input_names) <= set(grad.op.input_names) - set(grad.op.shape_only):
        return None
    inputs = {name: array for name, array in grad.inputs.items() if name in forward.input_names}
    return Sample(forward, inputs, grad.attrs)


def require_within_limits(op: str, deviations: list[Deviation]) -> None:
    __tracebackhide__ = True
    if beyond := [str(each) for each in deviations if each.ratio > 1]:
        raise AssertionError(f"{op}: " + "\n".join(beyond))


def assert_matches(
    sample: Sample,
    outputs: Mapping[str, Array],
    *,
    analytic_only: bool = False,
    rounds_intermediates: bool = False,
) -> None:
    """Assert that outputs, from any place or library, are right for this call."""
    __tracebackhide__ = True
    if not outputs:
        raise AssertionError(f"{sample.op.name}: there are no outputs to compare")
    deviations = Expectation(sample).deviations(
        outputs, analytic_only=analytic_only, rounds_intermediates=rounds_intermediates
    )
    require_within_limits(sample.op.name, deviations)
