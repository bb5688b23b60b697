import numpy as np

from placeops.opdefs.common.quantization import repeated
from placeops.opdefs.quantized.quantize_linear import bounds
from placeops.registry import SMALL_INT_DTYPES, Array, Context, rounded

from .common import formula


@formula
def quantize_linear(
    ctx: Context,
    x: Array,
    scale: Array,
    zero_point: Array,
    *,
    dtype: str,
    qmin: int | None,
    qmax: int | None,
    **granularity: int,
) -> Array:
    scale, zero_point = (repeated(each, x.shape, **granularity) for each in (scale, zero_point))
    ends = bounds(dtype, qmin, qmax)
    if dtype not in SMALL_INT_DTYPES:
        return rounded(np.clip(x / scale + zero_point, *ends), ctx.outputs.dtype)
    y = np.clip(np.rint(x / scale) + zero_point, *ends)
    return np.where(np.isnan(y), 0, y)
