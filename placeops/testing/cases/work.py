"""The budget of a derived case. It counts work and not seconds, so every machine gets the same."""

import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..trials.numpy_allocator import bytes_allocated

BUDGET = 2**28
"""The most elements that one call may make, its outputs and intermediates included."""
_LINE = 256
"""A line of Python counts as this many elements, so that loops and interpreters are counted."""
_UNCOUNTED = sys.stdlib_module_names | {"placeops", "numpy", "torch", "jax", "cupy", "numba"}
_FIRST, _TRUSTED = 4, 1024
"""The first length that is tried, and one at which a quadratic term has shown itself."""


def work_of(call: Callable[[], Any]) -> int:
    """The elements that NumPy makes in the call, and its lines. If it returns an int, that too."""
    lines = 0

    def count(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal lines
        lines += event == "line"
        return count

    def enter(frame: FrameType, event: str, argument: Any) -> Any:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        return None if package in _UNCOUNTED else count

    own, tracer = call(), sys.gettrace()  # a first call may compile
    try:
        sys.settrace(enter)
        made = bytes_allocated(call) // 8
    finally:
        sys.settrace(tracer)
    return made + _LINE * lines + (own if isinstance(own, int) else 0)


def is_affordable(work_at: Callable[[int], int], length: int, factor: int) -> bool:
    """Would a call be within the budget at this length?

    Its work is counted at short lengths, each `factor` times the last, and extrapolated. One that
    is quadratic, as attention is, would run out of memory before it could be stopped.
    """
    top, works = factor * _FIRST, [work_at(_FIRST), work_at(factor * _FIRST)]

    def predicted(at: int) -> float:
        # The steps show the highest power sooner than the totals, which have a constant part.
        first, step = works[-2] - works[-3] if works[2:] else 0, max(works[-1] - works[-2], 0)
        growths = [b / a for a, b in ((first, step), works[-2:]) if a > 0]
        power = min(max(1, round(math.log(max([1, *growths]), factor))), 12 // factor)
        return float(works[-1] + step * ((at / top) ** power - 1) / (1 - factor**-power))

    while True:
        fits, following = predicted(length) <= BUDGET, factor * top
        is_costly = predicted(following) - works[0] > BUDGET / 8
        if following >= length or (fits and top >= _TRUSTED) or is_costly:
            return fits
        top = following
        works.append(work_at(top))
