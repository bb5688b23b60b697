from typing import Any

from placeops.opdefs.scaled_dot_product_attention import grouped, host_weights, ungrouped
from placeops.registry import Array, Context

from .common import formula


@formula
def scaled_dot_product_attention(
    ctx: Context, query: Array, key: Array, value: Array, attn_mask: Array, **attrs: Any
) -> Array:
    return ungrouped(host_weights(query, key, attn_mask, **attrs) @ grouped(value, key), query)
