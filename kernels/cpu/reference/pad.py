from typing import Any

import numpy as np

from placeops.opdefs.indexing.pad import pairs
from placeops.registry import Array, Context, Shape, rounded

_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(ctx: Context, x: Array, *, paddings: Shape, pad_value: float, mode: str) -> Array:
    if mode != "constant" and any(paddings):
        return np.pad(x, pairs(paddings), _MODES[mode])
    out = np.full(ctx.outputs.shape, rounded(pad_value, x.dtype))
    inner = zip(paddings[::2], x.shape, strict=True)
    out[tuple(slice(before, before + size) for before, size in inner)] = x
    return out
