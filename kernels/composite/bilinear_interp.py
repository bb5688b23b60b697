from typing import Any

from placeops.opdefs.common.interpolation import resampled
from placeops.opdefs.images.bilinear_interp import taps
from placeops.program import Tensor


def bilinear_interp(ctx: Any, x: Tensor, **attrs: Any) -> Tensor:
    return resampled(x, taps, attrs)
