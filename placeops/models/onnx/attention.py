"""Attention and rotary embedding. ONNX puts heads before positions, and our ops after."""

import functools
import math
from typing import Any, Literal

from placeops.program import Tensor
from placeops.registry import require

from ..lowering.common import (
    iota,
    op,
    positions,
)
from ..lowering.movement import padded
from ..lowering.table import Call, Flag
from .entries import ELEMENT_TYPES, entry


def _split_heads(x: Tensor, heads: int | None, name: str) -> Tensor:
    """Return x as [batch, heads, positions, width]."""
    if x.ndim == 4:
        require(heads in (None, x.shape[1]), f"{name} is {heads}, but the shape is {x.shape}.")
        return x
    require(
        x.ndim == 3 and heads and x.shape[2] % heads == 0,
        f"shape {x.shape} cannot be split into heads with {name}={heads}.",
    )
    return _transpose_heads(x.reshape(*x.shape[:2], heads, x.shape[2] // (heads or 1)))


def _transpose_heads(x: Tensor) -> Tensor:
    return x.transpose(0, 2, 1, 3)


def _position_masks(
    call: Call, queries: int, keys: int, past: int, lengths: Tensor | None, left: int, right: int
) -> list[Tensor]:
    """Return the masks for padding and for the sliding window. A size of -1 is unbounded."""
    key, query = iota(call.tracer, keys), iota(call.tracer, queries)[:, None] + past
    masks = []
    if lengths is not None:  # the queries are the last of each sequence's real positions
        lengths = lengths.reshape(-1, 1, 1, 1)
        query, masks = query + (lengths - queries), [key < lengths]
    if left >= 0:
        masks.append(query - left <= key)
    if right >= 0:
        masks.append(key <= query + right)
    return masks


def _additive_mask(
    like: Tensor, mask: Tensor | None, visible: list[Tensor], keys: int
) -> Tensor | None:
    """Combine all masks into one bias that is added to the scores."""
    if mask is not None:
        is_bool = mask.dtype == bool
        mask = like.constant(0).where(mask, -math.inf) if is_bool else mask.astype(like.dtype)
        mask = padded(mask, [(0, max(keys - mask.shape[-1], 0))], -math.inf)
    if not visible:
        return mask
    seen = functools.reduce(Tensor.__and__, visible)
    return (like.constant(0) if mask is None else mask).where(seen, -math.inf)


def _score_stages(
    q: Tensor, k: Tensor, bias: Tensor | None, scale: float, softcap: float, precision: Any
) -> list[Tensor]:
    """Return the scores for each qk_matmul_output_mode, each rounded as ONNX specifies."""
    root = math.sqrt(abs(scale))
    product = (q * math.copysign(root, scale)).matmul(k * root, transpose_y=True)
    capped = (product / softcap).tanh() * softcap if softcap else product
    masked = capped if bias is None else capped + bias
    weights = op("softmax", masked.astype(precision), axis=-1).astype(q.dtype)
    if bias is not None:
        weights = weights.where(bias.max(-1, keepdims=True) != -math.inf, 0)
    return [product, capped, masked, weights]


def _repeat_kv(x: Tensor, heads: int) -> Tensor:
    require(heads % x.shape[1] == 0, f"{heads} heads are no multiple of {x.shape[1]}.")
    return x if heads == x.shape[1] else x.take(positions(heads) // (heads // x.shape[1]), 1)


@entry("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    call: Call,
    is_causal: Flag = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[None, 1, 10, 11, 16] = None,
) -> tuple[Any, ...]:
    q = _split_heads(query, q_num_heads, "q_num_heads")
    k, v = (_split_heads(each, kv_num_heads, "kv_num_heads") for each in (key, value))
    require(min(left_window_size, right_window_size) >= -1, "a window's size must be -1 or more.")
    require(softcap >= 0, f"softcap must not be negative, got {softcap}.")
    require((past_key is None) == (past_value is None), "past_key and past_value go together.")
    past = 0
    if past_key is not None:
        require(nonpad_kv_seqlen is None, "nonpad_kv_seqlen cannot go with past_key.")
        past = past_key.shape[2]
        k, v = op("concat", [past_key, k], axis=2), op("concat", [past_value, v], axis=2)
    (_, heads, queries, width), keys = q.shape, k.shape[2]
    scale = width**-0.5 if scale is None else scale
    precision = ELEMENT_TYPES[softmax_precision] if softmax_precision else q.dtype.name
    is_fused = not (softcap or call.has_output(3)) and precision in (q.dtype.name, "float32")
    window = left_window_size, 0 if is_causal else right_window_size
    is_plain_causal = window == (-1, 0) and not past and nonpad_kv_seqlen is None
    is_plain_causal = is_plain_causal and is_fused and attn_mask is None
    visible = []
    if not is_plain_causal:
        visible = _position_masks(call, queries, keys, past, nonpad_kv_seqlen, *window)
    bias, stage = _additive_mask(q, attn_mask, visible, keys), None
    if is_fused:
        inputs = *map(_transpose_heads, (q, k, v)), bias
        y = op("scaled_dot_product_attention", *inputs, is_causal=is_plain_causal, scale=scale)
    else:
        stages = _score_stages(q, _repeat_kv(k, heads), bias, scale, softcap, precision)
        y, stage = _transpose_heads(stages[3] @ _repeat_kv(v, heads)), stages[qk_matmul_output_mode]
    y = (
        _transpose_heads(y)
        if query.ndim == 4
        else y.reshape(y.shape[0], queries, heads * v.shape[3])
    )
    return y, k, v, stage


@entry("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: Flag = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _split_heads(x, num_heads or None, "num_heads")
    width = rotary_embedding_dim or heads.shape[3]
    require(0 <= width <= heads.shape[3], f"rotary_embedding_dim={width} does not fit {x.shape}.")
    if position_ids is not None:
        cos, sin = cos.take(position_ids, 0), sin.take(position_ids, 0)
    angles = sin[:, None], cos[:, None]
    y = op("rotary_embedding", heads[..., :width], *angles, interleaved=bool(interleaved))
    if width < heads.shape[3]:
        y = op("concat", [y, heads[..., width:]], axis=3)
    return y if x.ndim == 4 else _transpose_heads(y).reshape(x.shape)
