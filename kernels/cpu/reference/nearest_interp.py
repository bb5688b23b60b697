from typing import Any

import numpy as np

from placeops.opdefs.common.interpolation import spatial_axes
from placeops.registry import Array, Context


def nearest_interp(ctx: Context, x: Array, **attrs: Any) -> Array:
    for axis in reversed(spatial_axes(x.shape, **attrs)):
        source = (np.arange(axis.out, dtype=np.float32) * np.float32(axis.ratio)).astype(float)
        pixels = np.floor(source + 0.5 if attrs["align_corners"] else source)
        x = x.take(pixels.astype(np.intp), axis.dim, mode="clip")
    return x
