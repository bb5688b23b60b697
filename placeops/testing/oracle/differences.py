"""Finite differences of the float64 forward op: a check on gradients that shares no formula."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from placeops.registry import Array, is_complex, require

from ..compare import STRICT, Deviation, Expectation, repeatable_exact, worst_deviation
from ..samples import Sample, widen
from .inherited import Declared

_ELEMENTS = 8
"""The number of elements probed in each input: the first, the last, and random ones."""
_RELATIVE_STEP, _STEP_SIZES = 2.0**-13, 4
_AGREEMENT = 1e-5
_EPS = float(np.finfo(np.float64).eps)


class FiniteDifferences:
    """Slopes of sum(output * cotangent), at some elements of each differentiable input."""

    def __init__(self, grad: Expectation, seed: int = 0) -> None:
        origin = grad.sample.origin
        require(origin is not None, "finite differences need the forward call behind the gradient.")
        assert origin is not None
        assert origin.op.gradient is not None
        self.grad, self.gradient = grad, origin.op.gradient
        # What the gradient holds constant must be constant here too.
        results = repeatable_exact(origin)
        held = {name: results[output] for name, output in self.gradient.substitute.items()}
        attrs = {**origin.canonical().attrs, **self.gradient.override}
        self.forward = Sample(origin.op, {**origin.widened().inputs, **held}, attrs)
        self.cotangents = {
            name: widen(grad.sample.inputs[f"{name}_grad"]) for name in self.gradient.of
        }
        self.middle = self.forward.exact()
        # The grad op reads forward outputs as they were rounded, which moves its right answer.
        wide = grad.sample.widened()
        saved = {name: value for name, value in results.items() if name in wide.inputs}
        self.unrounded = replace(wide, inputs={**wide.inputs, **saved}).exact()
        rng = np.random.default_rng(seed)
        # An output that is rounded to a narrower dtype, as by cast, is a staircase.
        is_smooth = all(
            widen(self.middle[x]).dtype == self.middle[x].dtype for x in self.cotangents
        )
        self.probes = {
            f"{name}_grad": self._probe(name, rng)
            for name in self.gradient.wrt
            if is_smooth and name in origin.inputs and origin.inputs[name].size
            if grad.exact[f"{name}_grad"] is not None  # as for a mask that may be bool or float
        }

    def _probe(self, name: str, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Flat positions where the op is smooth, the slopes there, and bounds on their error."""
        array = self.forward.inputs[name]
        chosen = rng.choice(array.size, min(array.size, _ELEMENTS - 2), replace=False)
        finite, defined = array[np.isfinite(array)], np.isfinite(self.grad.exact[f"{name}_grad"])
        peak = float(np.abs(finite).max(initial=0))
        step = _RELATIVE_STEP * (peak * float(np.std(finite / peak) or 1) if peak else 1)
        directions = (1, 1j) if is_complex(array.dtype) else (1,)
        positions, slopes, errors = [], [], []
        for position in np.unique([0, array.size - 1, *chosen]):
            found = [self._slope(name, position, step * each) for each in directions]
            if defined.flat[position] and np.isfinite(found).all():
                positions.append(position)
                slopes.append(np.dot(directions, [slope for slope, _ in found]))
                errors.append(sum(error for _, error in found))
        return np.array(positions, int), np.array(slopes), np.array(errors)

    def _slope(self, name: str, position: int, step: complex) -> tuple[float, float]:
        """A slope and a bound on its error, or NaN at a kink or jump. The step shrinks to suit."""
        for _ in range(_STEP_SIZES):
            coarse, coarse_bend, _ = self._central(name, position, step)
            fine, fine_bend, noise = self._central(name, position, step / 2)
            # On a smooth curve the bend halves with the step; at a kink it stays.
            unrest = abs(fine - coarse) + abs(2 * fine_bend - coarse_bend)
            if unrest <= _AGREEMENT * abs(fine) + noise:
                # Richardson's step cancels the h² term, and the term itself bounds what is left.
                return (4 * fine - coarse) / 3, unrest + noise
            step /= 256
        return math.nan, math.nan

    def _central(self, name: str, position: int, step: complex) -> tuple[float, float, float]:
        """The mean of the slopes on either side, their difference, and their rounding error."""
        array, unit = self.forward.inputs[name], np.zeros_like(self.forward.inputs[name])
        with np.errstate(all="ignore"):
            # The step is the one that the floating-point sum really takes.
            unit.flat[position] = (array.flat[position] + step) - array.flat[position]
            width = abs(unit.flat[position])
            unit = self.gradient.project[name](unit) if name in self.gradient.project else unit
            ends = [
                replace(self.forward, inputs={**self.forward.inputs, name: moved}).exact()
                for moved in (array + unit, array - unit)
            ]
            rise = fall = size = np.float64(0)
            for output, cotangent in self.cotangents.items():
                middle, above, below = (each[output] for each in (self.middle, *ends))
                changed = np.isfinite(middle) & ((above != middle) | (below != middle))
                rise += np.vdot(cotangent[changed], (above - middle)[changed]).real
                fall += np.vdot(cotangent[changed], (middle - below)[changed]).real
                # Where nothing has changed, as in erf's tail, a move may be too small for float64.
                weights = np.abs(cotangent)
                weight = weights[changed].sum() if changed.any() else weights.max(initial=0)
                size += weight * np.abs(middle[np.isfinite(middle)]).max(initial=0)
            return (rise + fall) / (2 * width), (rise - fall) / width, 16 * _EPS * size / width

    def deviations(
        self, gradients: Mapping[str, Array], tolerance: Declared = STRICT
    ) -> list[Deviation]:
        found = []
        for name, (positions, slopes, errors) in self.probes.items():
            if (value := gradients.get(name)) is None or not positions.size:
                continue
            limit = self.grad.limit(name, tolerance)
            limit = np.broadcast_to(limit, value.shape).ravel()[positions] + errors
            moved = self.grad.exact[name].flat[positions] - self.unrounded[name].flat[positions]
            actual = np.where(limit == np.inf, slopes + moved, widen(value).ravel()[positions])
            worst = worst_deviation(name, actual, slopes + moved, limit, value.dtype)
            index = np.unravel_index(positions[worst.index[0]], value.shape)
            worst = replace(worst, index=tuple(map(int, index)), ratios=None)
            found.append(replace(worst, inherits=self.grad.inherits(tolerance)))
        return found
