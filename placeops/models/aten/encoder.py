"""The operators that nn.MultiheadAttention and nn.TransformerEncoderLayer call for inference."""

import math
from typing import Any

from placeops.program import Tensor

from ..lowering.common import op
from .entries import entry

_KEY_PADDING = 1


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y: Tensor = x.matmul(weight, transpose_y=True) + bias
    return y


@entry("_native_multi_head_attention")
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    *,
    mask_type: int | None,
    need_weights: bool = False,
    average_attn_weights: bool = True,
) -> Any:
    """Whatever its dtype, the mask hides a key where it is not 0."""
    parts = (slice(k * width, (k + 1) * width) for k in range(3))
    q, k, v = (
        _linear(x, qkv_weight[part], qkv_bias[part]).reshape(*x.shape[:2], heads, width // heads)
        for x, part in zip((query, key, value), parts, strict=True)
    )
    if mask is not None:
        mask = ~(mask[:, None, None] if mask_type == _KEY_PADDING else mask).astype(bool)
    attended = op("scaled_dot_product_attention", q, k, v, mask).reshape(query.shape)
    out = _linear(attended, out_weight, out_bias)
    if not need_weights:
        return out, out.full(0, (0,))
    scores = q.transpose(0, 2, 1, 3).matmul(k.transpose(0, 2, 3, 1)) / math.sqrt(width // heads)
    weights = op("softmax", scores if mask is None else scores.where(mask, -math.inf))
    return out, weights.mean(1) if average_attn_weights else weights


@entry("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Tensor, *arguments: Any) -> Any:
    *attention, uses_gelu, is_norm_first, eps = arguments[:9]
    first_norm, second_norm, up, down = (arguments[k : k + 2] for k in range(9, 17, 2))
    mask, mask_type = arguments[17:]

    def attend(x: Tensor) -> Any:
        return _multi_head_attention(x, x, x, *attention, mask=mask, mask_type=mask_type)[0]  # type: ignore[misc]

    def feed_forward(x: Tensor) -> Tensor:
        return _linear(op("gelu" if uses_gelu else "relu", _linear(x, *up)), *down)

    for block, vectors in ((attend, first_norm), (feed_forward, second_norm)):
        attrs = {"epsilon": eps, "begin_norm_axis": 2}
        if is_norm_first:
            x = x + block(op("layer_norm", x, *vectors, **attrs))
        else:
            x = op("layer_norm", x + block(x), *vectors, **attrs)
    return x
