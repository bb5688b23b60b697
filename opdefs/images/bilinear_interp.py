"""bilinear_interp: resize images by blending the four nearest pixels."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import Accuracy, Array

from ..casekit import hard, normal, toward_limit, uniform
from ..common.interpolation import Axis, coordinate_error, register_interp, spatial_axes
from ..primitives.common import positions_in


def taps(
    axis: Axis, *, align_corners: bool, align_mode: int, **_: Any
) -> list[tuple[Array, Array]]:
    shift = 0.0 if align_corners or align_mode else 0.5
    source = axis.within((positions_in(range(axis.out)) + shift) * axis.ratio - shift)
    low = source.astype(np.int64)
    return [(low, 1 - (source - low)), (np.minimum(low + 1, axis.size - 1), source - low)]


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    axes = spatial_axes(call.x.shape, **vars(call))
    scale = np.abs(call.x)
    for axis in axes:
        low = taps(axis, **vars(call))[0][0]
        near = [scale.take(low + step, axis.dim, mode="clip") for step in (-1, 0, 1, 2)]
        scale = np.maximum.reduce(near)
    # A scale that overflowed would count as unknown, though large pixels may cancel.
    widened = np.minimum(scale * (1 + coordinate_error(axes)), np.finfo(np.float64).max)
    return {"out": np.maximum(scale, widened)}


# fmt: off
register_interp(
    "bilinear_interp",
    "Output pixel k lies at k * step in the input; with align_mode 0 and no align_corners, at "
    "(k + 0.5) * step - 0.5. Beyond the outer pixels' centres it takes their values.",
    taps,
    [
        hard("one_pixel", x=normal(1, 2, 1, 5), out_h=3, out_w=1, align_corners=False, align_mode=0),
        hard("differences_overflow", x=toward_limit(uniform(1, 1, 3, 4, low=-0.9, high=0.9), 1), out_h=4, out_w=7),
    ],
    Accuracy(_error_scale),
)
# fmt: on
