"""The one comparison: a result against float64, within a limit derived from dtype and input.

For each element, with eps the machine epsilon of the arithmetic (float32 for 16-bit input):

    limit = half a unit in the output's last place
          + max(8 eps * the op's error scale, 4 * the reference's error in the same precision)

The second term of the maximum may be at most 4 times the first. An op that declares no error scale
gets one from `sensitivity`. Integers must be equal.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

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

from .samples import Sample, widen
from .sensitivity import sensitivity

ROUNDINGS = 8
"""A short formula rounds about this many times on the way to each term."""
HEADROOM = 4
"""How much worse than the reference another sound order of operations may do."""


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
        return (
            f"{self.output}{list(self.index)} is {actual}, expected {expected}: "
            f"error {self.error:.2g}, limit {self.limit:.2g}"
        )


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
        limit = np.broadcast_to(np.where(np.isfinite(limit), limit, 0), expected.shape)
        error = np.asarray(np.abs(actual - expected), np.float64)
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
    """float64 could not tell 2^60 + 1 from 2^60."""
    low, high = (each(actual, expected).astype(np.uint64) for each in (np.minimum, np.maximum))
    with np.errstate(over="ignore"):
        error = np.asarray(high - low, np.float64)
    limit = np.broadcast_to(limit, error.shape)
    index = tuple(map(int, np.unravel_index(np.argmax(error - limit), error.shape)))
    return Deviation(output, index, *(x[index].item() for x in (actual, expected, error, limit)))


class Expectation:
    """The exact outputs of a call, and how far a sound kernel may be from them."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample.canonical()
        self.metas = self.sample.infer()
        self.exact = self.sample.exact()
        origin = self.sample.origin
        if origin is None and (forward := sample.op.forward):
            origin = forward_call(forward, self.sample)
        fields = dict.fromkeys(sample.op.input_names) | (origin.exact() if origin else {})
        op, error_scale = self.sample.op, sample.op.accuracy.error_scale
        fields |= {**self.sample.widened().inputs, **self.sample.attrs, **self.exact}
        lists = {x: tuple(map(fields.get, members)) for x, members in op.members.items()}
        self._call = SimpleNamespace(**fields | lists)
        with np.errstate(all="ignore"):
            self._scales = op.spread(error_scale(self._call)) if error_scale else {}

    @functools.cached_property
    def _sensitivity(self) -> dict[str, Array]:
        wide = self.sample.widened()
        return sensitivity(
            lambda inputs: replace(wide, inputs=inputs).exact(), wide.inputs, self.exact
        )

    def _unique(self, name: str, value: Array) -> Array:
        form = self.sample.op.accuracy.unique_form.get(name)
        wide = widen(value)
        with np.errstate(all="ignore"):
            return form(self._call, wide) if form else wide

    @functools.cached_property
    def _same_precision(self) -> dict[str, Array]:
        try:
            return self.sample.run(place="cpu", variant=self.sample.oracle)
        except NotFoundError:  # the op has a reference only in float64
            return self.exact

    def limit(self, name: str, *, analytic_only: bool = False) -> Array:
        """Judge the reference itself with `analytic_only`, or it would set its own limit."""
        meta, exact = self.metas[name], self._unique(name, self.exact[name])
        assert meta is not None
        if not is_inexact(meta.dtype):
            return np.zeros(())
        stored, working = float_info(meta.dtype), np.finfo(compute_dtype(meta.dtype))
        with np.errstate(all="ignore"):
            sizes = np.where(np.isfinite(exact), np.abs(exact), 0)
            is_declared = name in self._scales
            if is_declared:
                scale = np.asarray(self._scales[name], np.float64)
            elif name in self.sample.op.accuracy.unique_form:
                scale = sizes.max(initial=0)
            else:
                # Nothing vouches for a reference's own formula, which may cancel where another
                # does not, so it is held only to the largest of its results.
                scale = np.maximum(self._sensitivity[name], sizes.max(initial=0) * analytic_only)
            # An infinite input can make the scale of a finite element infinite or NaN.
            scale = np.where(np.isfinite(scale), scale, sizes)
            # Devices may flush numbers below the smallest normal of their arithmetic to zero.
            floor = max(float(working.tiny), float(stored.smallest_subnormal) / 2)
            rounding = sizes * (float(stored.eps) / 2) + floor
            arithmetic = ROUNDINGS * float(working.eps) * scale
            if not analytic_only:
                seen = np.abs(self._unique(name, self._same_precision[name]) - exact) - rounding
                # Per unit of scale, so that one ill-conditioned element loosens no other.
                seen = seen / scale
                allowed = HEADROOM * seen[np.isfinite(seen)].max(initial=0) * scale
                # Where the op knows its error scale, a reference far beyond it is simply wrong.
                worst = HEADROOM * (seen * scale)[np.isfinite(seen)].max(initial=0)
                ceiling = HEADROOM * arithmetic if is_declared else np.maximum(arithmetic, worst)
                arithmetic = np.clip(allowed, arithmetic, ceiling)
            return rounding + arithmetic

    def deviations(
        self, outputs: Mapping[str, Array], *, analytic_only: bool = False
    ) -> list[Deviation]:
        """The worst element of each output. A wrong shape or dtype is an AssertionError."""
        found = []
        for name, value in outputs.items():
            if name not in self.metas:
                problem = unknown_name("output", name, self.metas)
                raise InvalidArgumentError(f"{self.sample.op.name}: {problem}")
            meta, value = self.metas[name], None if value is None else to_numpy(value)
            if meta != (given := None if value is None else TensorMeta.of(value)):
                raise AssertionError(f"{name} is {given}, expected {meta}")
            if meta is not None:
                actual, exact = (self._unique(name, v) for v in (value, self.exact[name]))
                limit = self.limit(name, analytic_only=analytic_only)
                if name in self.sample.op.accuracy.bounds:
                    low, high = self.sample.op.accuracy.bounds[name]
                    outside = (actual < low) | (actual > high)
                    exact = np.where(outside, np.clip(actual, low, high), exact)
                    limit = np.where(outside, 0, limit)
                strict = self.sample.op.accuracy.exact_specials
                found.append(worst_deviation(name, actual, exact, limit, meta.dtype, strict))
        return found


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
    sample: Sample, outputs: Mapping[str, Array], *, analytic_only: bool = False
) -> None:
    """Assert that outputs, from any place or library, are right for this call."""
    __tracebackhide__ = True
    if not outputs:
        raise AssertionError(f"{sample.op.name}: there are no outputs to compare")
    deviations = Expectation(sample).deviations(outputs, analytic_only=analytic_only)
    require_within_limits(sample.op.name, deviations)
