"""scaled_dot_product_attention: softmax(q k^T * scale + mask) v, on [batch, seq, heads, dim]."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    SAME_OR_WIDENED,
    UNKNOWN,
    Accuracy,
    Array,
    BoolAttr,
    DTypeRule,
    FloatAttr,
    Gradient,
    Input,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    register_op,
    require,
    require_shape,
    sizes_agree,
)

from ..casekit import (
    empty,
    hard,
    invalid,
    normal,
    ordinary,
    planted,
    product_error_scale,
    ragged,
    sum_growth,
    summation_growth,
)
from ..composed.common import call
from ..composed.manipulation import triangle


def infer_shape(
    query: TensorMeta, key: TensorMeta, value: TensorMeta, attn_mask: TensorMeta | None, **_: Any
) -> Shape:
    for name, x in {"query": query, "key": key, "value": value}.items():
        require(x.ndim == 4, f"{name} must be [batch, seq, heads, dim], got shape {x.shape}.")
    batch, queries, heads, dim = query.shape
    shape = require_shape("key", key, (batch, *key.shape[1:3], dim), "query's batch and dim")
    shape = require_shape("value", value, (*shape[:3], value.shape[3]), "key's, but for its dim")
    batch, keys, kv_heads, value_dim = shape
    require(
        UNKNOWN in (heads, kv_heads) or (heads % kv_heads if kv_heads else heads) == 0,
        f"key's {kv_heads} heads must divide query's {heads}.",
    )
    if attn_mask is not None:
        scores = batch, heads, queries, keys
        sizes = zip(attn_mask.shape[::-1], scores[::-1], strict=False)
        require(
            attn_mask.ndim <= 4 and all(own == 1 or sizes_agree(own, n) for own, n in sizes),
            f"attn_mask must broadcast to {scores} (batch, heads, queries, keys), "
            f"got {attn_mask.shape}.",
        )
    return batch, queries, heads, value_dim


def _infer_grad(*metas: Any, **attrs: Any) -> Any:
    *inputs, mask, out_grad = metas
    require_shape("out_grad", out_grad, infer_shape(*metas[:4]), "that of out")
    return *inputs, mask if mask and mask.dtype != bool else None


def split(
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    attn_mask: TensorMeta | None,
    *,
    is_causal: bool,
    scale: float | None,
) -> Split:
    heads = "heads" if key.shape[2] in (1, query.shape[2]) else None
    queries = None if is_causal else "queries"
    per_query, per_key = ["batch", queries, heads], ["batch", None, heads]
    mask = ["batch", heads, queries, None][4 - attn_mask.ndim :] if attn_mask else []
    return Split(
        {"query": per_query, "key": per_key, "value": per_key, "attn_mask": mask, "out": per_query}
    )


def factor(query: Array, scale: float | None) -> float:
    return 1 / math.sqrt(max(query.shape[3], 1)) if scale is None else scale


def factors(query: Array, scale: float | None) -> tuple[float, float]:
    """The factors for the query and for its products. One above 1 could overflow the query."""
    whole = factor(query, scale)
    return (whole, 1.0) if abs(whole) <= 1 else (1.0, whole)


def grouped(x: Array, key: Array) -> Array:
    """An array or a Tensor as [batch, key's heads, rows, dim].

    The queries of all the heads that share a key are rows of one matrix, so no key is repeated.
    """
    batch, length, heads, dim = x.shape
    rows = heads // max(key.shape[2], 1) * length
    return x.transpose(0, 2, 1, 3).reshape(batch, key.shape[2], rows, dim)


def ungrouped(x: Array, like: Array) -> Array:
    batch, length, heads, _ = like.shape
    return x.reshape(batch, heads, length, x.shape[3]).transpose(0, 2, 1, 3)


def scores_shape(query: Array, key: Array) -> Shape:
    return query.shape[0], query.shape[2], query.shape[1], key.shape[1]


def traced_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, *, is_causal: bool, scale: float | None
) -> Tensor:
    """The attention weights, with their rows laid out as by `grouped`."""

    def masked(scores: Tensor) -> Tensor:
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype == bool else scores + mask
        return scores.where(triangle(scores, 0, upper=False), -math.inf) if is_causal else scores

    before, after = factors(query, scale)
    rows: Tensor = grouped(query * before, key)
    products = rows.matmul(grouped(key, key), transpose_y=True)
    scores = masked(
        (products if after == 1 else products * after).reshape(scores_shape(query, key))
    )
    if mask is None:  # every query sees the first key
        return call("softmax", scores).reshape(products.shape)
    bias = masked(scores.full(0, (1, 1, scores.shape[2] if is_causal else 1, scores.shape[3])))
    # Only the mask makes a query blind. Scores that are -inf of themselves give NaN.
    top = scores.max(3, keepdims=True).where(bias.max(3, keepdims=True) == -math.inf, 0)
    is_blind, zero = top == -math.inf, scores.constant(0)
    weights = zero.where(is_blind, call("softmax", zero.where(is_blind, scores)))
    return weights.reshape(products.shape)


def host_weights(
    query: Array, key: Array, mask: Array, *, is_causal: bool, scale: float | None
) -> Array:
    """`traced_weights` in NumPy, for the reference and the error scales."""

    def masked(scores: Array) -> Array:
        if mask is not None:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        if is_causal:
            scores = np.where(np.tri(*scores.shape[2:], dtype=np.bool_), scores, -np.inf)
        return scores

    before, after = factors(query, scale)
    products = grouped(query * before, key) @ grouped(key, key).mT
    products *= after
    scores = masked(products.reshape(scores_shape(query, key)))
    bias = masked(np.zeros((1, 1, *scores.shape[2:]), scores.dtype))
    top = scores.max(3, keepdims=True, initial=-np.inf)
    is_blind = (top == -np.inf) & (bias == -np.inf).all(3, keepdims=True)
    powers = np.exp(scores - np.where(is_blind, 0, top))
    powers /= np.where(is_blind, 1, powers.sum(3, keepdims=True))
    return powers.reshape(products.shape)


def _rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    out_grad: Tensor,
    **attrs: Any,
) -> Any:
    weights = traced_weights(query, key, attn_mask, **attrs)
    q, k, v, g = (grouped(each, key) for each in (query, key, value, out_grad))
    scores_grad = call("softmax_grad", weights, g.matmul(v, transpose_y=True))
    scale = factor(query, attrs["scale"])
    return (
        ungrouped(scores_grad.matmul(k) * scale, query),
        ungrouped(scores_grad.matmul(q, transpose_x=True) * scale, key),
        ungrouped(weights.matmul(g, transpose_x=True), value),
        scores_grad.reshape(scores_shape(query, key)),
    )


def _weight_scales(call: SimpleNamespace) -> tuple[Array, Array]:
    """The weights, and their error scale: a score's absolute error is its weight's relative one."""
    query, key, mask = call.query, call.key, call.attn_mask
    weights = host_weights(query, key, mask, is_causal=call.is_causal, scale=call.scale)
    terms = product_error_scale(
        grouped(query * factor(query, call.scale), key), grouped(key, key).mT
    )
    if mask is not None and mask.dtype != bool:
        terms = (terms.reshape(scores_shape(query, key)) + np.abs(mask)).reshape(terms.shape)
    own = np.where(weights > 0, weights * terms, 0)
    powers = weights / weights.max(3, keepdims=True, initial=0)
    # The weights are summed over the keys, and in the gradient also over the queries.
    growth = 1 + np.maximum(sum_growth(powers, 3), summation_growth(weights.shape[2]))
    return weights, own + weights * (own.sum(3, keepdims=True) + growth)


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    scale = _weight_scales(call)[1] @ np.abs(grouped(call.value, call.key))
    return {"out": ungrouped(scale, call.query)}


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    weights, errors = _weight_scales(call)
    tensors = call.query, call.key, call.value, call.out_grad
    q, k, v, g = (np.abs(grouped(each, call.key)) for each in tensors)
    products, scale = g @ v.mT, abs(factor(call.query, call.scale))
    means = [(each * products).sum(3, keepdims=True) for each in (weights, errors)]
    scores = errors * (products + means[0]) + weights * means[1]
    scales = {
        "query_grad": ungrouped(scores @ k * scale, call.query),
        "key_grad": ungrouped(scores.mT @ q * scale, call.key),
        "value_grad": ungrouped(errors.mT @ g, call.value),
    }
    if call.attn_mask is not None:
        shape = call.attn_mask.shape
        spread = tuple(
            axis for axis, size in enumerate((1,) * (4 - len(shape)) + shape) if size == 1
        )
        scores = scores.reshape(scores_shape(call.query, call.key))
        scales["attn_mask_grad"] = scores.sum(spread).reshape(shape)
    return scales


def _qkv(
    queries: int, keys: int, heads: int = 2, kv_heads: int = 2, dim: int = 4
) -> dict[str, Any]:
    per_key = normal(2, keys, kv_heads, dim)
    return {"query": normal(2, queries, heads, dim), "key": per_key, "value": per_key}


_ONE_BLIND_ROW = np.array([[1, 0, 1], [0, 0, 0]], bool)

# fmt: off
_CASES = [
    ordinary("plain", **_qkv(8, 8, dim=16)),
    ragged("grouped_with_bias", **_qkv(3, 5, 6, 2) | {"value": normal(2, 5, 2, 7)}, attn_mask=normal(6, 1, 5), scale=0.3),
    ragged("causal_with_more_keys", **_qkv(3, 5, 3, 1), is_causal=True),
    ragged("fully_masked_row", **_qkv(2, 3), attn_mask=_ONE_BLIND_ROW),
    hard("causal_with_more_queries_and_a_mask", **_qkv(5, 3), attn_mask=[-math.inf, 0, 1], is_causal=True),
    hard("exponentials_overflow", **_qkv(3, 7), scale=50),
    hard("nan_in_a_masked_key", **_qkv(2, 3) | {"key": planted(normal(2, 3, 2, 4), (0, 1, 0, 0), math.nan)}, attn_mask=_ONE_BLIND_ROW).forward_only(),
    empty("no_keys", **_qkv(2, 0)),
    invalid("heads", "must divide", **_qkv(2, 2, 3, 2)),
    invalid("mask_shape", "attn_mask must broadcast", **_qkv(2, 3), attn_mask=normal(3, 2)),
    invalid("rank", "batch, seq, heads, dim", **_qkv(2, 2) | {"query": normal(2, 2, 8)}),
]
# fmt: on

register_op(
    "scaled_dot_product_attention",
    traits=Trait.PURE | Trait.PRODUCT,
    doc="out = softmax(query key^T * scale + attn_mask) value, for each head. "
    "A query that sees no key gives zeros.",
    inputs=[
        Input("query", "[batch, queries, heads, dim]."),
        Input("key", "[batch, keys, kv_heads, dim]. Neighbouring heads of query share one."),
        Input("value", "[batch, keys, kv_heads, value_dim]."),
        Input(
            "attn_mask",
            "Broadcast to [batch, heads, queries, keys]. True lets a query see a key; a float is "
            "added to the score.",
            optional=True,
            dtype=DTypeRule(
                "may be bool, or float32 for 16-bit input",
                lambda key: (*SAME_OR_WIDENED.allowed(key), np.dtype(bool)),
            ),
        ),
    ],
    attrs=[
        BoolAttr("is_causal", "Query i sees keys 0 to i: aligned at the top left.", default=False),
        FloatAttr("scale", "By default, 1 / sqrt(dim).", default=None),
    ],
    outputs=[Output("out", "[batch, queries, heads, value_dim].")],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=split,
    cases=_CASES,
    accuracy=Accuracy(_error_scale),
    gradient=Gradient(rule=_rule, infer_shape=_infer_grad, accuracy=Accuracy(_grad_error_scale)),
)
