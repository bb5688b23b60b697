from typing import Any

from placeops.opdefs.common.quantization import per_element
from placeops.opdefs.composed.common import call
from placeops.opdefs.quantized.quantize_linear import bounds
from placeops.program import Tensor
from placeops.registry import SMALL_INT_DTYPES


def quantize_linear(
    ctx: Any,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    *,
    dtype: str,
    qmin: int | None,
    qmax: int | None,
    **granularity: int,
) -> Tensor:
    y = x / per_element(scale, x.shape, **granularity)
    y = call("round", y) if dtype in SMALL_INT_DTYPES else y
    if zero_point is not None:
        y = y + per_element(zero_point.astype(x.dtype), x.shape, **granularity)
    low, high = bounds(dtype, qmin, qmax)
    return y.maximum(low).minimum(high).astype(dtype)
