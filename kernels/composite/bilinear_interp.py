from typing import Any

from placeops.opdefs.bilinear_interp import taps
from placeops.opdefs.interpkit import resampled
from placeops.program import Tensor


def bilinear_interp(ctx: Any, x: Tensor, **attrs: Any) -> Tensor:
    return resampled(x, taps, attrs)
