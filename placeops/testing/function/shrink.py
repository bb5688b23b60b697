"""Cuts a failing case down to a small one that fails the same check."""

import re
from collections.abc import Sequence

from .judge import Judge, Verdict
from .sizes import Axis, Inputs, Resizer

_BUDGET, _LEAST_COST = 2**23, 2**17
"""In elements, for all trials and for one."""


def _kind(verdict: Verdict) -> str:
    """A small input may raise for another reason. Numbers in a message change with the sizes."""
    if verdict.check != "exception":
        return verdict.check
    return re.sub(r"\d+", "0", verdict.message.partition("\n")[0])


def shrink(
    inputs: Inputs, verdict: Verdict, axes: Sequence[Axis], judge: Judge, resizer: Resizer
) -> tuple[Inputs, Verdict]:
    budget = _BUDGET

    def cut_to(axis: Axis, length: int) -> bool:
        nonlocal inputs, verdict, budget
        for from_end in (False, True):  # a masked prefix needs what follows it
            if budget <= 0 or axis.length(axis.at(length)) >= axis.length(inputs.sizes):
                break
            smaller = resizer.cut(inputs, axis.at(length), from_end=from_end)
            budget -= max(resizer.elements(smaller.sizes), _LEAST_COST)
            if _kind(found := judge(smaller)) == _kind(verdict):
                inputs, verdict = smaller, found
                return True
        return False

    # An axis that does not matter goes first, which makes the bisection of the others cheap.
    for axis in [each for each in axes if not (cut_to(each, 1) or cut_to(each, 2))]:
        passing = 2
        while budget > 0 and (gap := (axis.length(inputs.sizes) - passing) // axis.step) > 1:
            middle = passing + gap // 2 * axis.step
            if not cut_to(axis, middle):
                passing = middle
    return inputs, verdict
