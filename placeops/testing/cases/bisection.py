"""The search for the smallest sizes at which a failure remains. It knows nothing of calls."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from placeops.registry import Array, Shape

_MAX_TRIALS = 120
_MAX_ELEMENTS = 2**23
"""The budget for all trials together, so that a large failure does not take minutes."""


class Stepped(Protocol):
    @property
    def step(self) -> int:
        """The axis's length must be a multiple of this."""


AxisT = TypeVar("AxisT", bound=Stepped)


def shorten_axes(
    lengths: Mapping[AxisT, int],
    elements: Callable[[Mapping[AxisT, int]], float],
    try_cut: Callable[[Mapping[AxisT, int], bool], bool],
) -> None:
    """Shorten one axis at a time, the longest first, until none can be.

    Args:
        elements: The size of the call with some lengths; infinite if there is no such call.
        try_cut: Takes lengths, and whether to keep the end of each axis rather than its start. If
            the input still fails when it is cut so, it keeps that input and returns True.
    """
    current, trials, spent = dict(lengths), 0, 0.0

    def cut_to(axis: AxisT, steps: int) -> bool:
        nonlocal current, trials, spent
        shorter = current | {axis: steps * axis.step}
        if not 0 < shorter[axis] < current[axis] or (cost := elements(shorter)) == math.inf:
            return False
        for from_end in (False, True):  # a masked prefix needs what follows it
            if trials >= _MAX_TRIALS or spent > _MAX_ELEMENTS:
                break
            trials, spent = trials + 1, spent + cost
            if try_cut(shorter, from_end):
                current = shorter
                return True
        return False

    # An axis that does not matter goes first, which makes the bisection of the others cheap.
    for axis in sorted(current, key=lambda each: -current[each]):
        if not cut_to(axis, 1):
            cut_to(axis, 2)
    shortest: set[AxisT] = set()
    while waiting := [each for each in current if each not in shortest]:
        axis = max(waiting, key=current.__getitem__)
        before, passing = current[axis], 0
        while passing + 1 < (failing := current[axis] // axis.step):
            steps = min(4 * passing or 1, (passing + failing) // 2)  # short trials are cheap
            passing = passing if cut_to(axis, steps) else steps
        if current[axis] == before:
            shortest.add(axis)
        else:
            # The others may now go further, as a row does once its top k is shorter. So may this
            # one, since a length that passed was cut from other values.
            shortest = set() if cut_to(axis, failing - 1) else {axis}


def cropped(array: Array, shape: Shape, *, from_end: bool) -> Array:
    """A copy of the first or the last part of each axis."""
    pairs = zip(array.shape, shape, strict=True)
    parts = (slice(old - new, None) if from_end else slice(new) for old, new in pairs)
    return array[(*parts, ...)].copy()
