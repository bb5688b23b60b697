"""How far a function's results may be from those of its reference in float64.

The limit is that of `compare` for an op with no error scale. Each further allowance costs runs of
the reference, so it is worked out only for a result that needs it.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from placeops.libraries import Named
from placeops.opdefs.casekit import summation_growth
from placeops.registry import Array, DType, compute_dtype, float_info, is_inexact, rounded
from placeops.registry.internal import cached_property

from ..compare import HEADROOM, NARROW_ROUNDINGS, ROUNDINGS, Deviation, worst_deviation
from ..oracle.repeatability import require_repeatable
from ..oracle.sensitivity import sensitivity
from ..samples import widen
from .example import GRAD, CallError, Example

_GAIN = 64
"""Makes the steps of `sensitivity` outlast a reference's own cast to float32."""
_MAX_LOSS = 1 / 16
"""The largest share of the top result that a reference may lose and still be worth matching."""
_RESCALED = 2**10
"""An intermediate that underflows may then be multiplied, as silu's sigmoid is by x = -700."""
_LARGE = 2**14
_PERTURBATIONS = 4
_SINGLE = {"float64": np.dtype("float32"), "complex128": np.dtype("complex64")}


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def _peak(values: Array) -> float:
    return float(np.abs(_finite(values)).max(initial=0))


def _typical(sizes: Array) -> float:
    """The upper quartile, which one huge element does not move."""
    return float(np.quantile(sizes, 0.75, method="lower"))


def _eps(dtype: DType) -> float:
    return float(float_info(dtype).eps)


def _underflow_floor(dtype: DType) -> float:
    """The absolute floor of a limit, since devices may flush subnormal numbers to zero."""
    tiny = float(np.finfo(compute_dtype(dtype)).tiny)
    return max(tiny, float(float_info(dtype).smallest_subnormal) / 2)


class Expectation:
    """The reference's results for some inputs. It raises CallError if that refuses them.

    `usual_gradient` is the largest element of a gradient on the example itself.
    """

    def __init__(
        self, example: Example, reference: Callable[..., Any], arrays: Named, usual_gradient: float
    ) -> None:
        is_derived = arrays is not example.arrays
        self._example, self._arrays, self._is_derived = example, arrays, is_derived
        # The gradient of a mean shrinks as its input grows, so the example's would excuse too much.
        has_grown = any(x.size > example.arrays[name].size for name, x in arrays.items())
        self._usual_gradient = 0 if has_grown else usual_gradient
        self._run = functools.partial(example.run, reference)
        self._wide = {name: widen(x) for name, x in arrays.items()}
        outcome = self._run(self._wide)
        if not is_derived or all(x.size <= _LARGE for x in arrays.values()):
            again = self._run(self._wide).results
            require_repeatable("the reference", outcome.results, again, example.narrowest)
        self.cotangents, self._given = outcome.cotangents, outcome.results
        self._wide |= {name: widen(x) for name, x in outcome.cotangents.items()}
        self.exact = {name: widen(x) for name, x in outcome.results.items()}
        # A derived input may leave the function's domain, or overflow a plain formula in float64.
        is_masked = not all(np.isfinite(x).all() for x in self._wide.values())
        self.defined = {
            name: (~np.isnan(x) if is_masked else np.isfinite(x)) | (not is_derived)
            for name, x in self.exact.items()
        }
        self._spreads: dict[float, Named] = {}
        self._last_limit: Array = 0

    @property
    def largest_gradient(self) -> float:
        return max((_peak(x) for key, x in self.exact.items() if key.endswith(GRAD)), default=0)

    @property
    def is_in_range(self) -> bool:
        """Is every result finite, once it is rounded to its own dtype?"""
        pairs = ((x, self.own_precision.get(name, x).dtype) for name, x in self.exact.items())
        return all(np.isfinite(rounded(*each)).all() for each in pairs)

    def _evaluate(self, inputs: Named) -> Named:
        """The reference's results, or the exact ones if a step has left its domain."""
        with contextlib.suppress(CallError):
            found = self._run(inputs).results
            if all(found[name].shape == x.shape for name, x in self.exact.items()):
                return {name: widen(x) for name, x in found.items()}
        return self.exact

    @cached_property
    def _scales(self) -> Named:
        floats = {name: x for name, x in self.exact.items() if is_inexact(x.dtype)}

        def amplified(moved: Named) -> Named:
            inputs = {
                name: x if moved[name] is x else np.asarray(x + _GAIN * _finite(moved[name] - x))
                for name, x in self._wide.items()
            }
            found = self._evaluate(inputs)
            return {name: x + (found[name] - x) / _GAIN for name, x in floats.items()}

        scales = {k: _finite(x) for k, x in sensitivity(amplified, self._wide, floats).items()}
        # A backward pass subtracts terms that cancel whatever the inputs, as dP - sum(dO * O) does
        # in attention's first row. Those are of the gradient's typical size.
        return {k: x + x.mean() if k.endswith(GRAD) and x.size else x for k, x in scales.items()}

    @cached_property
    def own_precision(self) -> Named:
        """What the reference gives in the example's dtypes; nothing if it refuses those."""
        with contextlib.suppress(CallError):
            found = self._run(self._arrays).results
            return {
                k: found[k]
                for k, x in self.exact.items()
                if k in found and found[k].shape == x.shape
            }
        return {}

    @cached_property
    def _losses(self) -> Named:
        """The reference's own error. In float64, that is scaled down from its error in float32."""
        narrowest, found, factor = self._example.narrowest, {}, 1.0
        if narrowest is not None and narrowest.name in _SINGLE:
            single = {
                k: rounded(x, _SINGLE.get(x.dtype.name, x.dtype)) for k, x in self._wide.items()
            }
            found, factor = dict(self._evaluate(single)), 2.0**-29
        return {
            name: np.abs(widen(x) - self.exact[name]) * factor
            for name, x in (found or self.own_precision).items()
            if is_inexact(self.exact[name].dtype)
        }

    def _spread(self, name: str, step: float) -> Array:
        """How far a result moves when the inputs are rounded, which shows the jumps of a quantizer.

        Each random step is taken both ways, so that one of the two crosses a jump.
        """
        if step not in self._spreads:
            rng, spreads = np.random.default_rng(0), dict.fromkeys(self.exact, np.zeros(()))
            floats = {k: x for k, x in self._wide.items() if is_inexact(x.dtype)}
            for _ in range(_PERTURBATIONS if floats else 0):
                steps = {k: step * rng.standard_normal(x.shape) for k, x in floats.items()}
                for sign in (1, -1):
                    moved = {k: np.asarray(x * (1 + sign * steps[k])) for k, x in floats.items()}
                    for key, x in self._evaluate(self._wide | moved).items():
                        spreads[key] = np.fmax(spreads[key], np.abs(1.0 * x - self.exact[key]))
            self._spreads[step] = spreads
        return _finite(self._spreads[step][name])

    def _growth(self, name: str) -> float:
        """The error growth of the longest sum that the function might take one term at a time."""
        inputs = [x for x in self._wide.values() if is_inexact(x.dtype)] or [np.zeros(1)]
        terms = max(max(*x.shape, 1, x.size // self.exact[name].size) for x in inputs)
        distinct = max(np.unique(x.ravel()[: 4 * _LARGE]).size for x in inputs)
        return max(1, summation_growth(terms, distinct))

    def _rounding(self, name: str, dtype: DType) -> Array:
        """The error of rounding the result.

        The reference may round its own too, even in float64.
        """
        sizes = _finite(np.abs(self.exact[name]))
        return sizes * (_eps(dtype) + _eps(self._given[name].dtype)) / 2 + _underflow_floor(dtype)

    def _loss(self, name: str, dtype: DType) -> Array:
        seen = _finite(self._losses.get(name, 0) - self._rounding(name, dtype)).clip(0)
        scale = self._scales[name]
        # Per unit of scale, so that one ill-conditioned element loosens no other.
        return HEADROOM * np.maximum(
            seen, np.minimum(_finite(seen / scale).max() * scale, seen.max())
        )

    def _cancellation(self, name: str, eps: float, *, is_seen: bool) -> Array:
        """The allowance for terms that cancel for any input, which `sensitivity` cannot see."""
        scale = self._scales[name]
        if not name.endswith(GRAD):
            # As in 1 + erf(x). Unless the reference does so too, half of the digits must be right.
            floor = ROUNDINGS * eps * _typical(scale)
            return floor if is_seen else np.minimum(floor, math.sqrt(eps) * scale)
        # A saturated softmax leaves one gradient near 0, so the others must give the terms' size.
        inputs = max(_peak(self._wide[key]) for key in self._example.floats)
        share = max(ROUNDINGS * eps * max(1, inputs), 0 if scale.any() else math.sqrt(eps))
        # Where all of them saturate, as in a sigmoid's y (1 - y), the example must give it.
        return max(share * self.largest_gradient, ROUNDINGS * eps * self._usual_gradient)

    def _float_limits(self, name: str, dtype: DType, narrow: float, step: float) -> Iterator[Array]:
        sizes = _finite(np.abs(self.exact[name]))
        kinds = [x for x in (dtype, self._example.narrowest) if x is not None]
        working = max(map(compute_dtype, kinds), key=_eps)
        rounding = self._rounding(name, dtype) + (
            NARROW_ROUNDINGS * _underflow_floor(dtype) if narrow else 0
        )
        per_scale = ROUNDINGS * _eps(working) * self._growth(name) + NARROW_ROUNDINGS * narrow
        if sizes.size > _LARGE and self._is_derived:  # the small cases judge the small elements
            yield rounding + per_scale * (sizes + _typical(sizes))
        arithmetic = per_scale * self._scales[name]
        yield rounding + arithmetic
        loss = np.minimum(self._loss(name, dtype), _MAX_LOSS * sizes.max())
        is_seen = bool((loss > HEADROOM * arithmetic).any())
        arithmetic = np.maximum(arithmetic, loss)
        arithmetic += self._cancellation(name, _eps(working), is_seen=is_seen)
        arithmetic += _RESCALED * _underflow_floor(working)
        yield rounding + arithmetic
        yield rounding + np.maximum(arithmetic, self._spread(name, step) * (1 + per_scale))

    def _integer_limits(self, name: str, step: float) -> Iterator[Array]:
        yield np.zeros(())
        lost = self.own_precision.get(name, self.exact[name]) != self.exact[name]
        yield np.maximum(self._spread(name, step), lost).clip(max=1)

    def _worst(self, name: str, actual: Array, limit: Array, judged: Array) -> Deviation:
        exact = self.exact[name]
        wide = widen(actual) if judged.all() else np.where(judged, widen(actual), exact)
        return worst_deviation(name, wide, exact, limit, actual.dtype)

    def deviation(self, name: str, actual: Array, *, rounds_intermediates: bool) -> Deviation:
        """The worst element of one result, which has the right shape and is not empty."""
        narrowest = self._example.narrowest or np.dtype(np.float64)
        narrow = _eps(narrowest) if rounds_intermediates and narrowest.itemsize == 2 else 0
        step = narrow or ROUNDINGS * _eps(compute_dtype(narrowest))
        with np.errstate(all="ignore"):
            for limit in (
                self._float_limits(name, actual.dtype, narrow, step)
                if is_inexact(actual.dtype)
                else self._integer_limits(name, step)
            ):
                if (worst := self._worst(name, actual, limit, self.defined[name])).ratio <= 1:
                    break
            self._last_limit = limit
        return worst

    def differs_only_at_ties(self, name: str, actual: Array) -> bool:
        """Is an integer result wrong only at ties, such as a top-k's indices among equal values?"""
        if is_inexact(actual.dtype):
            return False
        step = ROUNDINGS * _eps(compute_dtype(self._example.narrowest or np.dtype(np.float64)))
        with np.errstate(all="ignore"):
            error = np.abs(1.0 * widen(actual) - self.exact[name])
            return bool((error <= self._spread(name, step)).all())

    def is_lost_alike(self, name: str, actual: Array) -> bool:
        """After a failed `deviation`: is the reference as wrong, in the example's dtypes?"""
        if name not in self.own_precision:
            return False
        own, limit = self.own_precision[name], self._last_limit
        with np.errstate(all="ignore"):
            if is_inexact(actual.dtype):
                limit = np.maximum(
                    limit, self._rounding(name, actual.dtype) + self._loss(name, actual.dtype)
                )
                is_alike = ~np.isfinite(own) & np.isfinite(self.exact[name])
            else:
                is_alike = own == actual
            return self._worst(name, actual, limit, self.defined[name] & ~is_alike).ratio <= 1
