"""Says whether the gradient's loops, which do not rescale, can take a call."""

from __future__ import annotations

import math

import numpy as np

from ...runtime.jit import In, Sums, WideIn, helper
from ...runtime.thread_pool import Tasks
from ...vector.simd import read, rounded
from ..normalize import largest_magnitude

_HARMLESS_GAIN = 2.0**16
"""Times this, an error of half the least subnormal stays far below the least normal number."""


@helper
def _least_magnitude(values: In) -> float:
    """The least other than 0, and at most 1."""
    least = 1.0
    for at in range(values.size):
        size = abs(read(values, at))
        least = size if 0 < size < least else least
    return least


@Tasks
def check_range(
    task: int,
    tasks: int,
    epsilon: float,
    variances: WideIn,
    scale: WideIn,
    y_grad: In,
    in_range: Sums,
) -> None:
    """The saved variances must be in range, and no term that underflows may be magnified."""
    low, high, tiny = math.inf, 0.0, np.finfo(rounded(0, scale)).tiny
    for at in range(variances.size):
        total = variances[at] + epsilon
        low, high = total if total < low else low, total if total > high else high
    in_range[0] = low >= tiny and high < math.inf
    gain = max(1.0, largest_magnitude(scale, scale.size))
    if in_range[0] and gain > _HARMLESS_GAIN * math.sqrt(low):
        in_range[0] = _least_magnitude(y_grad) * _least_magnitude(scale) > tiny * 2.0**40
