"""Finite differences of the float64 forward op: a check on gradients that shares no formula."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from placeops.registry import Array, require

from .compare import Deviation, Expectation, worst_deviation
from .samples import Sample, widen

_ELEMENTS = 8
"""Elements probed in each input: the first, the last, and random ones."""
_RELATIVE_STEP = 2.0**-13


class FiniteDifferences:
    """Slopes of sum(output * cotangent), at some elements of each differentiable input."""

    def __init__(self, grad: Expectation, seed: int = 0) -> None:
        origin = grad.sample.origin
        require(origin is not None, "finite differences need the forward call behind the gradient.")
        assert origin is not None
        assert origin.op.gradient is not None
        self.grad, self.gradient = grad, origin.op.gradient
        # What the gradient holds constant must be constant here too.
        results = origin.exact()
        held = {name: results[output] for name, output in self.gradient.substitute.items()}
        attrs = {**origin.canonical().attrs, **self.gradient.override}
        self.forward = Sample(origin.op, {**origin.widened().inputs, **held}, attrs)
        self.cotangents = {
            name: widen(grad.sample.inputs[f"{name}_grad"]) for name in self.gradient.of
        }
        rng = np.random.default_rng(seed)
        self.probes = {
            f"{name}_grad": self._probe(name, rng)
            for name in self.gradient.wrt
            if name in origin.inputs and origin.inputs[name].size
        }

    def _probe(self, name: str, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Flat positions, the slopes there, and bounds on the slopes' own error."""
        array = self.forward.inputs[name]
        chosen = rng.choice(array.size, min(array.size, _ELEMENTS - 2), replace=False)
        positions = np.unique([0, array.size - 1, *chosen])
        step = _RELATIVE_STEP * float(np.std(array) or np.abs(array).max() or 1)
        slopes, errors = np.zeros(len(positions), array.dtype), np.zeros(len(positions))
        for k, position in enumerate(positions):
            for direction in (1, 1j) if array.dtype.kind == "c" else (1,):
                coarse, _ = self._central(name, position, step * direction)
                fine, noise = self._central(name, position, step * direction / 2)
                # Richardson's step cancels the h² term, and the term itself bounds what is left.
                slopes[k] += direction * (4 * fine - coarse) / 3
                errors[k] += abs(fine - coarse) + noise
        return positions, slopes, errors

    def _central(self, name: str, position: int, step: complex) -> tuple[float, float]:
        array, unit = self.forward.inputs[name], np.zeros_like(self.forward.inputs[name])
        unit.flat[position] = step
        # The step is the one that the floating-point sum really takes.
        unit = (array + unit) - array
        width = 2 * abs(unit.flat[position])
        unit = self.gradient.project[name](unit) if name in self.gradient.project else unit
        ends = [
            replace(self.forward, inputs={**self.forward.inputs, name: moved}).exact()
            for moved in (array + unit, array - unit)
        ]
        change = size = 0.0
        for output, cotangent in self.cotangents.items():
            difference = ends[0][output] - ends[1][output]
            change += np.vdot(cotangent, difference).real
            size += np.abs(cotangent[difference != 0]).sum() * np.abs(ends[0][output]).max(
                initial=0
            )
        return change / width, 8 * float(np.finfo(np.float64).eps) * size / width

    def deviations(self, gradients: Mapping[str, Array]) -> list[Deviation]:
        found = []
        for name, (positions, slopes, errors) in self.probes.items():
            if (value := gradients.get(name)) is None:
                continue
            limit = np.broadcast_to(self.grad.limit(name), value.shape).ravel()[positions] + errors
            worst = worst_deviation(
                name, widen(value).ravel()[positions], slopes, limit, value.dtype
            )
            index = np.unravel_index(positions[worst.index[0]], value.shape)
            found.append(replace(worst, index=tuple(map(int, index))))
        return found
