"""How far a reference's results move when its inputs are rounded.

No kernel can be asked for much less error than that, so it stands in for the size of the terms that
form each element. It belongs to the mathematics: every spelling of a reference gives the same.
"""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from placeops.registry import Array, is_inexact

from ..samples import widen

_TRIALS, _GROUPS = 5, 3
_SMOOTH_STEP = 2.0**-26
"""A relative step far above float64's rounding, and small enough to cross few jumps."""
_JUMP = 2.0**13
"""A slope this many times the largest value is a jump, as of floor."""


class Sensitivity:
    def __init__(
        self,
        evaluate: Callable[[Mapping[str, Array]], Mapping[str, Array]],
        inputs: Mapping[str, Array],
        results: Mapping[str, Array],
        exact_inputs: Collection[str],
    ) -> None:
        """A jump does not count if only `exact_inputs` cause it: no kernel has rounded those."""
        self._evaluate, self._inputs = evaluate, inputs
        self._results = {name: x for name, x in results.items() if x is not None}
        floats = [name for name, x in inputs.items() if is_inexact(x.dtype)]
        self._exact = [name for name in floats if name in exact_inputs]
        self._rounded = [name for name in floats if name not in exact_inputs]
        self._slopes: dict[str, Array] | None = None
        self._movements: dict[float, dict[str, Array]] = {}

    def movement(self, name: str, step: float) -> Array:
        """How far each element of a result moves, for random relative steps of this size."""
        if self._slopes is None:
            tensors = (*self._inputs.values(), *self._results.values())
            sizes = (np.abs(x[np.isfinite(x)]) for x in tensors if is_inexact(x.dtype))
            most = _JUMP * _SMOOTH_STEP * max((x.max(initial=0) for x in sizes), default=0)
            self._slopes = self._moved(self._exact, _SMOOTH_STEP, (1,), most)
        if step not in self._movements:  # each step both ways, so that one of them crosses a jump
            self._movements[step] = self._moved(self._rounded, step, (1, -1), np.inf)
        moved, dtype = self._movements[step][name], self._results[name].dtype
        if dtype.kind in "iu":  # a quantizer's quotient may be a half, however exact its operands
            return moved + self._moved(self._exact, step, (1, -1), np.inf)[name].clip(max=1)
        return moved + self._slopes[name] * (is_inexact(dtype) * step / _SMOOTH_STEP)

    def _moved(
        self, names: list[str], step: float, signs: tuple[int, ...], most: float
    ) -> dict[str, Array]:
        rng, total = np.random.default_rng(0), dict.fromkeys(self._results, np.zeros(()))
        # In groups, so that a jump in one input hides few others' slopes.
        for group in filter(None, (names[k::_GROUPS] for k in range(_GROUPS))):
            furthest = dict.fromkeys(self._results, np.zeros(()))
            for _ in range(_TRIALS):
                steps = {x: step * rng.standard_normal(self._inputs[x].shape) for x in group}
                for sign in signs:
                    moved = {x: np.asarray(self._inputs[x] * (1 + sign * steps[x])) for x in group}
                    for name, change in self._changes(moved).items():
                        furthest[name] = np.maximum(
                            furthest[name], np.where(change < most, change, 0)
                        )
            total = {name: x + furthest[name] for name, x in total.items()}
        return total

    def _changes(self, moved: Mapping[str, Array]) -> dict[str, Array]:
        try:
            found = self._evaluate({**self._inputs, **moved})
        except Exception:  # the step has left the reference's domain
            return {}
        return {
            name: np.abs(1.0 * widen(found[name]) - x)
            for name, x in self._results.items()
            if found[name].shape == x.shape
        }
