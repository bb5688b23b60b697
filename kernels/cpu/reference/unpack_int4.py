from typing import Any

import numpy as np

from placeops.registry import Array, Context


def nibbles(packed: Array, size: int, dtype: str) -> Array:
    """A right shift of int8 extends the sign."""
    out = np.empty((*packed.shape[:-1], size), dtype)
    out[..., ::2] = (packed << 4).view(dtype) >> 4
    out[..., 1::2] = packed[..., : size // 2].view(dtype) >> 4
    return out


def unpack_int4(ctx: Context, x: Array, *, dtype: str, **_: Any) -> Array:
    return nibbles(x, ctx.outputs.shape[-1], dtype)
