from typing import Any

from placeops.opdefs.images.pool2d import pool_axes, pooled
from placeops.program import Tensor


def pool2d(ctx: Any, x: Tensor, *, pooling_type: str, **attrs: Any) -> Tensor:
    for along in pool_axes(x.shape, **attrs):
        x = pooled(x, along, pooling_type)
    return x
