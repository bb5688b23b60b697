import math
from typing import Any

import numpy as np

from placeops.opdefs.linalg.scaled_dot_product_attention import grouped, host_weights, ungrouped
from placeops.registry import Array, Context, require_host_memory

from .common import formula


@formula
def scaled_dot_product_attention(
    ctx: Context, query: Array, key: Array, value: Array, attn_mask: Array, **attrs: Any
) -> Array:
    if not (key.shape[1] and ctx.outputs.size):
        return np.zeros(ctx.outputs.shape)
    # The scores are quadratic in the length, and about three arrays of them are alive at once.
    require_host_memory(3 * query.itemsize * math.prod(query.shape[:3]) * key.shape[1])
    return ungrouped(host_weights(query, key, attn_mask, **attrs) @ grouped(value, key), query)
