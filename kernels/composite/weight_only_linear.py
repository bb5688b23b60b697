from typing import Any

from placeops.opdefs.composed.common import call
from placeops.opdefs.quantized.weight_only_linear import code_dtype, granularity
from placeops.program import Tensor


def weight_only_linear(
    ctx: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor,
    weight_zero_point: Tensor | None,
    *,
    weight_dtype: str,
    group_size: int,
) -> Tensor:
    """The float weights are a temporary of the call."""
    if "4" in weight_dtype:
        weight = call("unpack_int4", weight, size=x.shape[-1], dtype=code_dtype(weight_dtype))
    if weight_zero_point is not None:  # it may be a float
        weight = weight.astype(weight_zero_point.dtype)
    real = call(
        "dequantize_linear", weight, weight_scale, weight_zero_point, **granularity(group_size)
    )
    out = (x[None] if x.ndim == 1 else x).matmul(real, transpose_y=True)
    return out if bias is None else out + bias
