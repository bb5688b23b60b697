"""Interpolation of any rank. It is separable, with taps and weights computed on the host."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placeops.opdefs.common.windows import unfold
from placeops.program import Tensor

from .common import constant, positions, require_table, tracer_of


class Resized(NamedTuple):
    """An axis, its new size, and the part of it that is kept."""

    size: int
    out: int
    scale: float
    start: float = 0
    end: float = 1

    def sources(self, transformation: str) -> NDArray[Any]:
        """Return each output's coordinate in the input. The transformations have ONNX's names."""
        size, out, scale, start, end = self
        at = positions(out)
        match transformation:
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "align_corners":
                return at * (size - 1) / max(out - 1, 1)
            case "tf_crop_and_resize":
                steps = at * (size - 1) / (out - 1) if out > 1 else at + (size - 1) / 2
                return start * (size - 1) + (end - start) * steps
            case "pytorch_half_pixel" if out == 1:
                return np.zeros(1)
            case "half_pixel_symmetric":
                return (size - out / scale) / 2 + (at + 0.5) / scale - 0.5
        return (at + 0.5) / scale - 0.5


def resample(
    x: Tensor,
    axis: int,
    sources: NDArray[Any],
    *,
    cubic_a: float | None = None,
    stretch: float = 1,
    exclude_outside: bool = False,
) -> Tensor:
    """Interpolate x at fractional positions along one axis. The caller widens x once for all axes.

    The filter is the triangle, or Keys' cubic with the coefficient `cubic_a`. Antialiasing makes it
    `stretch` times as wide. A tap outside x reads the edge, unless such taps are excluded.
    """
    reach, last = math.ceil((1 if cubic_a is None else 2) * stretch), x.shape[axis] - 1
    require_table(2 * reach, len(sources))
    offsets = positions(2 * reach)[:, None]
    taps = np.floor(sources).astype(np.int64) + offsets + 1 - reach
    d = abs(taps - sources) / stretch
    if (a := cubic_a) is None:
        weights = np.maximum(1 - d, 0)
    else:
        near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = np.where(d <= 1, near, np.where(d < 2, far, 0))
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps <= last))
    # An infinite pixel must meet neither weights of both signs, nor one that is 0 but for rounding.
    taps, merged = taps.clip(0, last), np.zeros_like(weights)
    np.add.at(merged, (taps - taps[0], positions(len(sources))), weights / weights.sum(0))
    is_read = ~(abs(merged) < 2.0**-50 * (last + 1) / stretch)
    pixels = unfold(x, axis, np.where(is_read, taps[0] + offsets, last + 1), 0)
    merged = merged.reshape(*taps.shape, *[1] * (x.ndim - axis - 1))
    return (pixels * constant(tracer_of(x), merged, x.dtype)).sum(axis)
