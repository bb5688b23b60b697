from typing import Any

import numpy as np

from placeops.opdefs.common.interpolation import spatial_axes
from placeops.registry import Array, Context

from .common import formula


@formula
def bilinear_interp(ctx: Context, x: Array, **attrs: Any) -> Array:
    is_half_pixel = attrs["align_mode"] == 0 and not attrs["align_corners"]
    for axis in reversed(spatial_axes(x.shape, **attrs)):
        pixels = np.arange(axis.out)
        source = (pixels + 0.5) * axis.ratio - 0.5 if is_half_pixel else pixels * axis.ratio
        fraction, whole = np.modf(axis.within(source))
        low, high = (x.take(whole.astype(np.intp) + k, axis.dim, mode="clip") for k in (0, 1))
        fraction = fraction.reshape(-1, *[1] * (3 - axis.dim))
        high = np.where(fraction == 0, 0, high)  # 0 * inf is NaN
        x = low * (1 - fraction).astype(x.dtype) + high * fraction.astype(x.dtype)
    return x
