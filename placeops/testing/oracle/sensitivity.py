"""How far a reference's results move when its inputs are rounded.

No kernel can be asked for much less error than that, so it stands in for the size of the terms that
form each element. It belongs to the mathematics: every spelling of a reference gives the same.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from placeops.registry import Array, is_inexact, is_integral
from placeops.registry.internal import cached_property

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
        operands: Collection[str],
    ) -> None:
        """A jump does not count if only `exact_inputs` cause it: no kernel has rounded those.

        But those of them that are `operands` may move an integer by one step.
        """
        self._evaluate, self._inputs = evaluate, inputs
        self._results = {name: x for name, x in results.items() if x is not None}
        floats = [name for name, x in inputs.items() if is_inexact(x.dtype)]
        self._exact = tuple(name for name in floats if name in exact_inputs)
        self._rounded = tuple(name for name in floats if name not in exact_inputs)
        self._operands = tuple(name for name in self._exact if name in operands)
        self._found: dict[Any, dict[str, Array]] = {}

    def movement(self, name: str, step: float, *, once: bool = False) -> Array:
        """How far each element of a result moves, for random relative steps of this size.

        With `once`, only the first step is taken, which gives a lower bound.
        """
        dtype, signs = self._results[name].dtype, (1,) if once else (1, -1)
        # Each step both ways, so that one of them crosses a jump.
        moved = self._moved(self._rounded, step, signs, once, np.inf)[name]
        if is_integral(dtype):  # a quantizer's quotient may be a half, however exact its operands
            return moved + self._moved(self._operands, step, signs, once, np.inf)[name].clip(max=1)
        if dtype.name == "bool" or not self._exact:
            return moved
        slopes = self._moved(self._exact, _SMOOTH_STEP, (1,), once, self._least_jump)[name]
        return moved + slopes * (step / _SMOOTH_STEP)

    @cached_property
    def _least_jump(self) -> float:
        tensors = (*self._inputs.values(), *self._results.values())
        sizes = (np.abs(x[np.isfinite(x)]) for x in tensors if is_inexact(x.dtype))
        return float(_JUMP * _SMOOTH_STEP * max((x.max(initial=0) for x in sizes), default=0))

    def _moved(
        self, names: tuple[str, ...], step: float, signs: tuple[int, ...], once: bool, most: float
    ) -> dict[str, Array]:
        if (key := (names, step, signs, once)) in self._found:
            return self._found[key]
        total = dict.fromkeys(self._results, np.zeros(()))
        groups = [names[k::_GROUPS] for k in range(min(_GROUPS, len(names)))]
        for number, group in enumerate(groups):
            rng, furthest = np.random.default_rng(number), dict.fromkeys(total, np.zeros(()))
            has_jump = False
            for _ in range(1 if once else _TRIALS):
                steps = {x: step * rng.standard_normal(self._inputs[x].shape) for x in group}
                for sign in signs:
                    moved = {x: np.asarray(self._inputs[x] * (1 + sign * steps[x])) for x in group}
                    for name, x in self._changes(moved).items():
                        furthest[name] = np.maximum(furthest[name], np.where(x < most, x, 0))
                        has_jump |= bool(((x >= most) & (x < np.inf)).any())
            if has_jump and len(group) > 1:  # a jump in one input hides the others' slopes
                groups += [(x,) for x in group]
            else:
                total = {name: x + furthest[name] for name, x in total.items()}
        self._found[key] = total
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
