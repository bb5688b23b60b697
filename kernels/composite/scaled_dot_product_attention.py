from typing import Any

from placeops.opdefs.linalg.scaled_dot_product_attention import grouped, traced_weights, ungrouped
from placeops.program import Tensor


def scaled_dot_product_attention(
    ctx: Any, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, **attrs: Any
) -> Any:
    weights = traced_weights(query, key, attn_mask, **attrs)
    return ungrouped(weights.matmul(grouped(value, key)), query)
