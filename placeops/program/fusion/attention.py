"""Finds scaled_dot_product_attention where a Program spells it in pieces."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .graph import Call, Graph, Rewrite, Value
from .patterns import Number, Op, Var, is_real, matches, spelling

_HIDES = -1e30
"""A score that is this far down has no weight, beside any that is not."""
_KEEP_FINITE = ("add", "subtract", "multiply", "cast", "reshape", "transpose", "expand", "slice")
_DEEPEST_MASK = 12

_product = Number("scale") * Op(
    "matmul",
    Number("query_scale") * Var("query"),
    Number("key_scale") * Var("key"),
    transpose_x=False,
    transpose_y=Var("transpose_key"),
)
_scores = _product + Var("mask") | Op("where", Var("mask"), _product, Number("fill")) | _product
_softmax = Op("softmax", _scores, axis=Var("axis"))
_guarded = Op("where", Op("isnan", Var("weights")), 0, Var("weights"))


def recognize_attention(graph: Graph, call: Call) -> Iterator[Rewrite]:
    if call.op.name != "matmul" or call.attrs["transpose_x"] or call.attrs["transpose_y"]:
        return
    out, (weights, value) = call.outputs[0], call.inputs
    if not (weights.maker and out.ndim <= 4 and out.size and is_real(out)):
        return
    guard: tuple[Call, ...] = ()
    for found, calls in matches(_guarded, weights.maker):
        weights, guard = found["weights"], calls
    for found, calls in matches(_softmax, weights.maker) if weights.maker else ():
        query, key = found["query"], found["key"]
        scale = found["scale"] * found["query_scale"] * found["key_scale"]
        if found["axis"] != weights.ndim - 1 or not 0 < scale < math.inf:
            continue
        if any(x.shape[:-2] != out.shape[:-2] for x in (query, key, value)):
            continue
        if (masking := _masking(found, weights, is_guarded=bool(guard))) is None:
            continue
        new = graph.fused(
            "scaled_dot_product_attention",
            _by_token(graph, query),
            _by_token(graph, key, is_transposed=not found["transpose_key"]),
            _by_token(graph, value),
            scale=scale,
            origin=weights.call,
            **masking,
        )
        new = graph.reshape(graph.transpose(new, (0, 2, 1, 3)), out.shape)
        yield Rewrite({out: new}, (*guard, *calls))


def _by_token(graph: Graph, x: Value, *, is_transposed: bool = False) -> Value:
    """[batch, heads, seq, dim] as [batch, seq, heads, dim]. A lone leading axis is the heads'."""
    x = graph.reshape(x, (1,) * (4 - x.ndim) + x.shape)
    return graph.transpose(x, (0, 3, 1, 2) if is_transposed else (0, 2, 1, 3))


def _masking(found: Mapping[str, Any], weights: Value, *, is_guarded: bool) -> Any:
    """The op's arguments for the mask, or None if it would not give the same.

    For a query that sees no key the op gives zeros. So does torch's guard, but softmax gives NaN.
    """
    mask, fill = found.get("mask"), found.get("fill")
    if mask is None:
        return {}
    if fill is not None and not fill <= _HIDES:
        return None
    if not mask.constant:
        is_same = is_guarded or _is_finite(mask, _DEEPEST_MASK)
        is_same = is_same if fill is None else is_guarded and fill == -math.inf
        return {"attn_mask": mask} if is_same else None
    values = np.atleast_2d(mask.constant.array())
    values = values.astype(np.float32) if values.itemsize == 2 else values
    plain, hidden = (values == 0, values <= _HIDES) if fill is None else (values, ~values)
    if plain.all():
        return {}
    if values.shape[-2:] == weights.shape[-2:]:
        causal = np.tri(*weights.shape[-2:], dtype=np.bool_)
        if np.where(causal, plain, hidden).all():
            return {"is_causal": True}
    is_blind = (values == -math.inf if fill is None else hidden).all(-1).any()
    return (
        None if is_blind and not (is_guarded and fill in (None, -math.inf)) else {"attn_mask": mask}
    )


def _is_finite(value: Value, depth: int) -> bool:
    """Is it plain arithmetic on integers, bools and finite constants, as a padding mask is?"""
    if not is_real(value):
        return True
    if value.constant:
        return bool(np.isfinite(value.constant.array()).all())
    op, inputs, _ = spelling(value)
    is_plain = depth and op in (*_KEEP_FINITE, "where", "scale")
    return bool(is_plain) and all(_is_finite(x, depth - 1) for x in inputs)
