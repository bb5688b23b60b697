from placeops.opdefs.common.quantization import repeated
from placeops.registry import Array, Context

from .common import formula


@formula
def dequantize_linear(
    ctx: Context, x: Array, scale: Array, zero_point: Array, **granularity: int
) -> Array:
    steps = x.astype(scale.dtype)
    if zero_point is not None:
        steps -= repeated(zero_point.astype(scale.dtype), x.shape, **granularity)
    steps *= repeated(scale, x.shape, **granularity)
    return steps
