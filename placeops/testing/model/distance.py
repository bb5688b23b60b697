"""How far one tensor is from its float64 value, in a few numbers."""

import math
from typing import NamedTuple

import numpy as np

from placeops.registry import Array, DType, is_inexact, rounded

from ..samples import widen

_FILL_GAP, _LEAST_FILL = 100, 1000


class Distance(NamedTuple):
    error: float
    """‖x - exact‖ / ‖exact‖; or for integers, the share of elements that differ."""
    largest: float = 0
    """The largest error of one element, over the root mean square of the exact ones."""
    cosine: float | None = None


def disagrees(x: Array, exact: Array, dtype: DType) -> Array:
    """Where only one of the two is finite in `dtype`, or they are infinities of opposite signs."""
    if not is_inexact(dtype):
        return np.zeros(exact.shape, bool)
    with np.errstate(all="ignore"):
        x, stored = widen(x), widen(rounded(exact, dtype))
        is_finite = np.isfinite(stored)
        return (np.isfinite(x) != is_finite) | (~is_finite & (x.real * stored.real < 0))


def distance(x: Array, exact: Array, dtype: DType, ignored: Array = np.False_) -> Distance:
    """It is infinite if they disagree on what is finite. NaN and infinity count for no more."""
    if not is_inexact(dtype):
        return Distance(float(np.count_nonzero(x != exact)) / max(exact.size, 1))
    if (disagrees(x, exact, dtype) & ~ignored).any():
        return Distance(math.inf, math.inf)
    with np.errstate(all="ignore"):
        is_counted = np.isfinite(x := widen(x)) & np.isfinite(exact) & ~ignored
        x, exact = _without_fills(x[is_counted], widen(exact)[is_counted])
        if not (peak := np.abs(exact).max(initial=0)):
            return Distance(*[float(np.abs(x).max(initial=0))] * 2)
        x, exact = x / peak, exact / peak  # so that no square overflows
        norm, errors = np.linalg.norm(exact), np.abs(x - exact)
        cosine = float(np.vdot(x, exact).real / (np.linalg.norm(x) * norm))
        return Distance(
            float(np.linalg.norm(errors) / norm),
            float(errors.max() * math.sqrt(exact.size) / norm),
            min(max(cosine, -1), 1) if math.isfinite(cosine) else None,
        )


def _without_fills(x: Array, exact: Array) -> tuple[Array, Array]:
    """Scales a mask's fill, such as -1e9, down to the other values, whose errors it would hide."""
    sizes = np.abs(exact)
    if sizes.max(initial=0) < _LEAST_FILL:
        return x, exact
    ordered = np.sort(sizes[sizes > 0])
    above = ordered[1:] >= np.maximum(_FILL_GAP * ordered[:-1], _LEAST_FILL)
    if not above.any():
        return x, exact
    others = ordered[: above.argmax() + 1]
    scale = np.where(sizes > others[-1], others.mean() / sizes, 1)
    return x * scale, exact * scale
