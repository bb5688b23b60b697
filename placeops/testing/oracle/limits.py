"""The one rule for how far an element may be from its exact value. docs/limits.md explains it.

    limit = half a unit in its last place + 8 eps * its error scale + what the kernel declares

Only the reference's float64 results enter it, and never its own error in a narrower dtype.
"""

import contextlib
import enum
import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from placeops.opdefs.casekit import sum_growth, summation_growth
from placeops.registry import (
    Array,
    DType,
    TensorMeta,
    as_dtype,
    compute_dtype,
    float_info,
    is_float,
    is_float8,
    is_half,
    is_inexact,
    is_integral,
    is_narrow_float,
    rounded,
)
from placeops.registry.internal import PRECISIONS, Tolerance, cached_property

from ..samples import Sample, widen
from .references import references_only
from .sensitivity import Sensitivity

ROUNDINGS = 8
"""A short formula rounds about this many times on the way to each term."""
NARROW_ROUNDINGS = 2
"""The allowance for rounding to a narrower format, in its eps: four half units."""
_NEAR_OVERFLOW = 2.0**992
"""Above this, a result times the growth of its sum may overflow float64."""
_RESCALED = 2**10
"""An intermediate that underflows may then be multiplied, as silu's sigmoid is by x = -700."""
_VANISHED = 2.0**-32
"""A result this far below the call's others is float64's noise around 0."""
_SAMPLED = 2**14


def finite_or(values: Array, other: Array) -> Array:
    finite = np.isfinite(values)
    return values if finite.all() else np.where(finite, values, other)


def typical(sizes: Array) -> float:
    """The upper quartile of the sizes above 0, which one huge element does not move."""
    sizes = np.ravel(sizes)
    sizes = sizes[(sizes > 0) & (sizes < math.inf)]
    sizes = np.sort(sizes[:: sizes.size // _SAMPLED | 1])
    return float(sizes[(sizes.size - 1) * 3 // 4]) if sizes.size else 0.0


def _eps(dtype: DType) -> float:
    return float(float_info(dtype).eps)


def _growth(x: Array, terms: int) -> float:
    """The error growth of a sum of this many of an input's elements."""
    if is_integral(x.dtype):
        return summation_growth(terms, np.unique(x.ravel()[:_SAMPLED]).size)
    if terms in x.shape:
        return float(sum_growth(x, x.shape.index(terms)).max())
    return float(sum_growth(x.ravel()[:terms], 0).max())


class Effort(enum.IntEnum):
    """How much of an estimated scale is worked out. Less gives a lower bound on the limit."""

    SIZES = 0
    GROWTH = 1
    ONE_STEP = 2
    FULL = 3


class Limits:
    """The limits of one call's outputs.

    `exact` has the reference's results, `expected` the form of them that is compared, and `scales`
    the error scales that the op declares. `usual` has, for a derived case, the typical scale of
    each output on the ordinary inputs that it came from. `call` is what the op's hooks get.
    """

    def __init__(
        self,
        sample: Sample,
        metas: Mapping[str, TensorMeta | None],
        exact: Mapping[str, Array],
        expected: Mapping[str, Array],
        scales: Mapping[str, Array],
        usual: Mapping[str, float],
        call: SimpleNamespace,
    ) -> None:
        self._call = call
        self._sample, self._metas, self._exact = sample, metas, exact
        self._expected, self._scales, self._usual = expected, scales, usual
        self._wide = sample.widened()
        # A built-in op declares the terms that no input shows, and no sound kernel moves its jumps.
        self._is_inferred = not sample.op.builtin
        self._growths: dict[str, float] = {}

    def limit(self, name: str, tolerance: Tolerance, effort: Effort) -> Array:
        """The largest error allowed in each element."""
        meta, rtol, atol = self._metas[name], tolerance.rtol, tolerance.atol or 0
        assert meta is not None
        with np.errstate(all="ignore"):
            sizes = self._sizes(name)
            declared = atol + rtol * sizes if rtol else atol
            if name in self._sample.op.accuracy.interval:  # which holds all its other right values
                return np.asarray(declared, np.float64)
            working = self._working(meta.dtype)
            # A tolerance below the usual rounding is stricter than none: rtol=0 asks for exactness.
            share = min(ROUNDINGS * _eps(working), math.inf if rtol is None else rtol)
            narrow = NARROW_ROUNDINGS * self._narrow_eps(tolerance)
            if not is_inexact(meta.dtype):
                is_exact = name in self._scales or not max(share, narrow)
                moved = 0 if is_exact else self._movement(name, max(share, narrow), effort)
                return np.asarray(declared + moved, np.float64)
            limit = self._rounding(name, meta.dtype, working) + declared
            if share:
                limit = limit + self._arithmetic(name, share, working, effort)
            if narrow and name not in self._sample.op.accuracy.unique_form:
                limit = limit + self._narrow_rounding(name, narrow, effort)
            is_short_of_range = tolerance.precision == "float16" and effort == Effort.FULL
            return limit + self._out_of_range(name) if is_short_of_range else limit

    def interval(self, name: str, tolerance: Tolerance) -> list[Array]:
        """The least and the most that an output that is rounded to steps may be."""
        floats = (x.dtype for x in self._sample.inputs.values() if is_inexact(x.dtype))
        working = max(map(compute_dtype, floats), key=_eps, default=np.dtype(np.float32))
        share = min(
            ROUNDINGS * _eps(working), math.inf if tolerance.rtol is None else tolerance.rtol
        )
        error = share + NARROW_ROUNDINGS * self._narrow_eps(tolerance)
        with np.errstate(all="ignore"), references_only():
            ends = list(map(widen, self._sample.op.accuracy.interval[name](self._call, error)))
            return [np.minimum(*ends), np.maximum(*ends)]

    def own_rounding(self, name: str, actual: Array) -> Array:
        """Half a unit more, if a user's reference rounds its result even when given float64.

        A sound kernel that rounds to the same dtype then gives the next number only near a tie, and
        so seldom. One that truncates does so half of the time, and gets nothing.
        """
        given, meta = self._exact[name].dtype, self._metas[name]
        if not (self._is_inferred and meta and (is_half(given) or given == np.float32)):
            return 0
        is_off = np.isfinite(actual) & (actual != self._expected[name])
        if given == meta.dtype and is_half(given) and is_off.sum() > 4 + actual.size / 8:
            return 0
        return self._sizes(name) * (_eps(given) / 2)

    def typical_scale(self, name: str) -> float:
        """The error scale of a typical element of a floating-point output."""
        step = ROUNDINGS * _eps(self._working(self._exact[name].dtype))
        is_large = any(x.size > _SAMPLED for x in self._sample.inputs.values())
        effort = Effort.ONE_STEP if is_large else Effort.FULL
        with np.errstate(all="ignore"):
            return typical(self._estimate(self._model(name), step, effort)) / step

    def _sizes(self, name: str) -> Array:
        return finite_or(np.abs(1.0 * self._expected[name]), 0)

    def _working(self, dtype: DType) -> DType:
        """The dtype of the arithmetic behind a result."""
        kinds = [dtype, self._sample.dtype] if self._is_inferred else [dtype]
        floats = (compute_dtype(each) for each in kinds if is_inexact(each))
        return max(floats, key=_eps, default=np.dtype(np.float64))

    def _rounding(self, name: str, stored: DType, working: DType) -> Array:
        # Devices may flush numbers below the smallest normal of their arithmetic to zero.
        subnormal = float(float_info(stored).smallest_subnormal)
        floor = max(float(np.finfo(working).tiny), subnormal / 2)
        return self._sizes(name) * (_eps(stored) / 2) + floor

    def _arithmetic(self, name: str, share: float, working: DType, effort: Effort) -> Array:
        """`share` times the error scale."""
        sizes = self._sizes(name)
        if name in self._scales:
            scale = np.asarray(self._scales[name], np.float64)
            # An infinite input can make the scale of a finite element infinite or NaN.
            error = share * finite_or(scale, sizes)
            overflowed = (sizes > _NEAR_OVERFLOW) & ~np.isfinite(scale)
            if overflowed.any():  # the growth fits once it is multiplied by eps
                return np.where(overflowed, error * self._growth(name), error)
            return error
        if name in self._sample.op.accuracy.unique_form:
            return share * sizes.max(initial=0)
        step = share * (self._growth(name) if effort else 1)
        error = self._estimate(name, step, effort)
        if not self._is_inferred:
            return error
        hidden = self._hidden(name, step, share, effort)
        return error + hidden + _RESCALED * float(np.finfo(working).tiny)

    def _estimate(self, name: str, step: float, effort: Effort) -> Array:
        return step * self._sizes(name) + self._movement(name, step, effort)

    def _movement(self, name: str, step: float, effort: Effort) -> Array:
        if effort < Effort.ONE_STEP:
            return 0
        return self._sensitivity.movement(name, step, once=effort < Effort.FULL)

    def _hidden(self, name: str, step: float, share: float, effort: Effort) -> float:
        """The error of terms that cancel for any input, as in 1 + erf(x), and so move no result.

        They are taken to be a typical element's. If all elements cancel, as at saturation, they are
        the ordinary case's.
        """
        own = typical(self._estimate(self._model(name), step, effort))
        return max(own, share * self._usual.get(name, 0))

    def _model(self, name: str) -> str:
        """The result itself; or the largest one, if it is 0 for any input, as a bias's gradient
        before a norm is."""
        sizes = self._typical_sizes
        largest = max(sizes, key=sizes.__getitem__)
        return largest if sizes[name] <= _VANISHED * sizes[largest] else name

    @cached_property
    def _typical_sizes(self) -> dict[str, float]:
        floats = (x for x, meta in self._metas.items() if meta and is_inexact(meta.dtype))
        return {name: typical(self._sizes(name)) for name in floats}

    def _growth(self, name: str) -> float:
        """The error growth of the longest sum that a kernel might take one term at a time."""
        if name not in self._growths:
            # Indices may repeat the few terms of a table, as in a paged cache.
            numbers = (x for x in self._wide.inputs.values() if x.size and x.dtype != bool)
            inputs = [x for x in numbers if self._is_inferred or is_inexact(x.dtype)]
            terms = [self._terms(name, x) for x in inputs]
            # The terms are products of the inputs, so they are alike only if each factor's are.
            longest = (x for x, n in zip(inputs, terms, strict=True) if n == max(terms))
            self._growths[name] = max(1, min((_growth(x, max(terms)) for x in longest), default=0))
        return self._growths[name]

    def _terms(self, name: str, x: Array) -> int:
        """How many of an input's elements may meet in one of a result's."""
        result = self._exact[name]
        if self._is_inferred and self._sample.is_gradient(name) and x.size > result.size:
            # A weight's gradient sums over every axis that the weight lacks.
            return max(*x.shape, math.prod((Counter(x.shape) - Counter(result.shape)).elements()))
        return int(max(*x.shape, 1, x.size // max(result.size, 1)))

    def _narrow_eps(self, tolerance: Tolerance) -> float:
        """The eps of the narrowest format that the kernel says it rounds to, or 0."""
        eps = PRECISIONS.get(tolerance.precision or "", 0)
        if tolerance.rounds_intermediates:
            tensors = (*self._sample.inputs.values(), *filter(None, self._metas.values()))
            halves = {x.dtype for x in tensors if is_half(x.dtype)}
            eps = max([eps, *map(_eps, halves)])
        return eps

    def _narrow_rounding(self, name: str, step: float, effort: Effort) -> Array:
        """The further error of rounding operands or intermediates, but not sums, by `step`."""
        sizes = self._sizes(name)
        error = self._estimate(name, step, effort)
        if name in self._scales:  # which knows of terms that always cancel, and if there are none
            mean = (sizes / max(sizes.size, 1)).sum()
            error = np.fmin(step * self._scales[name], error + step * mean)
        elif self._is_inferred and self._sample.is_gradient(name):
            error = error + self._hidden(name, step, step, effort)
        elif self._is_inferred:
            error = np.maximum(error, step * self._typical_sizes[name])
        # A subnormal intermediate loses more, and may then be scaled up.
        dtype = self._sample.dtype
        tiny = float(float_info(dtype).tiny) if is_inexact(dtype) and not is_float8(dtype) else 0
        return error + (error > 0) * 4 * step * tiny

    def _out_of_range(self, name: str) -> Array:
        """What operands lose to float16's range. A result that they overflow has no limit."""
        inputs = {
            key: widen(rounded(x, as_dtype("float16"))) if x.dtype == np.float64 else x
            for key, x in self._wide.inputs.items()
        }
        with contextlib.suppress(Exception):  # the reference may refuse infinity
            lost = np.abs(widen(self.evaluate(inputs)[name]) - self._expected[name])
            return np.where(np.isfinite(self._expected[name]), finite_or(lost, np.inf), 0)
        return 0

    def evaluate(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The reference's results for other float64 inputs."""
        return replace(self._wide, inputs=inputs).exact()

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        inputs = self._wide.inputs
        results = {name: widen(x) for name, x in self._exact.items() if x is not None}
        if not self._is_inferred:
            return Sensitivity(self.evaluate, inputs, results, inputs, ())
        # Whole numbers are labels, masks or counts, even in a floating-point dtype.
        whole = {k for k, x in inputs.items() if x.dtype == np.float64 and (x == np.rint(x)).all()}
        tied = _sharing_values(self._sample.inputs)
        return Sensitivity(self.evaluate, inputs, results, whole | tied, whole - tied)


def _sharing_values(inputs: Mapping[str, Array]) -> set[str]:
    """The inputs that have values in common, as points on a bin's edge do.

    Outside 16 bits that is no chance, but a test of the comparison between them.
    """
    floats = {k: x for k, x in inputs.items() if is_float(x.dtype) and not is_narrow_float(x.dtype)}
    values = {k: np.unique(x[x != 0]) for k, x in floats.items() if x.size <= _SAMPLED}
    return {
        name
        for pair in itertools.combinations(values, 2)
        for a, b in [map(values.__getitem__, pair)]
        if 10 * np.intersect1d(a, b, assume_unique=True).size > min(a.size, b.size)
        for name in pair
    }
