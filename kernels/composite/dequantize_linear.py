from typing import Any

from placeops.opdefs.common.quantization import per_element
from placeops.program import Tensor


def dequantize_linear(
    ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor | None, **granularity: int
) -> Tensor:
    steps = x.astype(scale.dtype)
    if zero_point is not None:
        steps = steps - per_element(zero_point.astype(scale.dtype), x.shape, **granularity)
    return steps * per_element(scale, x.shape, **granularity)
