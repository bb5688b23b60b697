"""nearest_interp: resize images by repeating or dropping pixels."""

import math
from typing import Any

import numpy as np

from placeops.registry import Array

from ..casekit import hard, normal, planted, ragged
from ..common.interpolation import Axis, register_interp
from ..primitives.common import EXACT, positions_in


def taps(axis: Axis, *, align_corners: bool, **_: Any) -> list[tuple[Array, None]]:
    """The source pixels, found in float32 as in Paddle and torch: at an edge, rounding decides."""
    source = positions_in(range(axis.out)).astype(np.float32) * np.float32(axis.ratio)
    positions = (source.astype(np.float64) + 0.5 * align_corners).astype(np.int64)
    return [(np.minimum(positions, axis.size - 1), None)]


register_interp(
    "nearest_interp",
    "Output pixel k is input pixel floor(k * step); with align_corners, floor(k * step + 0.5).",
    taps,
    [
        ragged("quarter", x=normal(1, 1, 9, 10), scale=0.25, align_corners=False),
        hard("nan", x=planted(normal(1, 1, 2, 3), (0, 0, 1, 1), math.nan), out_h=4, out_w=6),
    ],
    EXACT,
)
