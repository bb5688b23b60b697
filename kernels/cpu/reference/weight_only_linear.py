import math

import numpy as np

from placeops.opdefs.common.quantization import repeated
from placeops.opdefs.quantized.weight_only_linear import code_dtype, granularity
from placeops.registry import Array, Context

from .common import formula
from .unpack_int4 import nibbles

_TILE_ELEMENTS = 1 << 18
"""The weights are expanded a few rows at a time, which stay in cache until BLAS has read them."""


@formula
def weight_only_linear(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array,
    weight_scale: Array,
    weight_zero_point: Array,
    *,
    weight_dtype: str,
    group_size: int,
) -> Array:
    terms, blocks = x.shape[-1], granularity(group_size)
    x = x.reshape(math.prod(x.shape[:-1]), terms)
    out, step = np.empty((len(x), len(weight)), x.dtype), _TILE_ELEMENTS // (terms + 1) + 1
    for start in range(0, len(weight), step):
        tile = weight[(rows := slice(start, start + step))]
        tile = nibbles(tile, terms, code_dtype(weight_dtype)) if "4" in weight_dtype else tile
        scale, zero_point = (
            repeated(each[rows] if np.ndim(each) else each, tile.shape, **blocks)
            for each in (weight_scale, weight_zero_point)
        )
        out[:, rows] = x @ (np.subtract(tile, zero_point, dtype=x.dtype) * scale).T
    return out if bias is None else out + bias
