"""Cuts a failing case down to a small one that fails the same check."""

import re
from collections.abc import Mapping, Sequence

from ..cases.bisection import shorten_axes
from .judge import Judge, Verdict
from .sizes import Axis, Inputs, Resizer, Sizes

_LEAST_COST = 2**17
"""The least cost of a trial, in elements. Even a small one runs the reference many times."""


def _kind(verdict: Verdict) -> str:
    """A key for the kind of failure. An exception goes by its message, without the numbers."""
    if verdict.check != "exception":
        return verdict.check
    return re.sub(r"\d+", "0", verdict.message.partition("\n")[0])


def shrink(
    inputs: Inputs, verdict: Verdict, axes: Sequence[Axis], judge: Judge, resizer: Resizer
) -> tuple[Inputs, Verdict]:
    def sizes_at(lengths: Mapping[Axis, int]) -> Sizes:
        return {old: new for axis, n in lengths.items() for old, new in axis.at(n).items()}

    def cost(lengths: Mapping[Axis, int]) -> int:
        return max(resizer.elements(sizes_at(lengths)), _LEAST_COST)

    def try_cut(lengths: Mapping[Axis, int], from_end: bool) -> bool:
        nonlocal inputs, verdict
        smaller = resizer.cut(inputs, sizes_at(lengths), from_end=from_end)
        if _kind(found := judge(smaller)) != _kind(verdict):
            return False
        inputs, verdict = smaller, found
        return True

    shorten_axes({axis: axis.length(inputs.sizes) for axis in axes}, cost, try_cut)
    return inputs, verdict
