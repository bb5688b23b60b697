"""Finds scaled_dot_product_attention where a Program spells it in pieces."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from placeops.registry import compute_dtype, float_info

from .graph import Call, Graph, Rewrite, Value, number_like
from .patterns import Number, Op, Var, canonical_op, is_real, matches

_product = Number("scale") * Op(
    "matmul",
    Number("query_scale") * Var("query"),
    Number("key_scale") * Var("key"),
    transpose_x=False,
    transpose_y=Var("transpose_key"),
)
# A finite fill is no mask: it takes all the weight if the other scores are lower still.
_scores = (
    _product + Var("bias")
    | Op("where", Var("is_attended"), _product, -math.inf)
    | Op("where", Var("is_masked"), -math.inf, _product)
    | _product
)
_softmax = Op("softmax", _scores, axis=Var("axis"))
_guarded = Op("where", Op("isnan", Var("weights")), 0, Var("weights"))


def recognize_attention(graph: Graph, call: Call) -> Iterator[Rewrite]:
    if call.op.name != "matmul" or call.attrs["transpose_x"] or call.attrs["transpose_y"]:
        return
    out, (weights, value) = call.outputs[0], call.inputs
    if not (weights.producer and out.ndim <= 4 and out.size and is_real(out)):
        return
    guard: tuple[Call, ...] = ()
    for found, calls in matches(_guarded, weights.producer):
        weights, guard = found["weights"], calls
    limits = float_info(compute_dtype(out.meta.dtype))
    for found, calls in matches(_softmax, weights.producer) if weights.producer else ():
        query, key = found["query"], found["key"]
        scale = found["scale"] * found["query_scale"] * found["key_scale"]
        is_normal = float(limits.tiny) <= scale <= float(limits.max)
        if found["axis"] != weights.ndim - 1 or not is_normal:
            continue
        if any(x.shape[:-2] != out.shape[:-2] for x in (query, key, value)):
            continue
        # Of three axes the first is the batch, unless a transpose has just brought heads there.
        op, _, attrs = canonical_op(query)
        is_one_head = out.ndim == 3 and not (op == "transpose" and attrs["perm"][0])
        mask, is_causal = _mask(graph, found, weights)
        # A query that sees no key gets zeros from the op, but NaN from a softmax with no guard.
        needs_nan = not guard and mask and _may_hide_all_keys(mask)
        if needs_nan and mask and is_real(mask):
            mask, needs_nan = _nan_in_hidden_rows(graph, mask, call), False
        mask = mask and _with_heads(graph, mask, is_one_head)
        q, k, v = (_with_heads(graph, x, is_one_head) for x in (query, key, value))
        new = graph.fused(
            "scaled_dot_product_attention",
            _swap_heads(graph, q),
            _swap_heads(graph, k) if found["transpose_key"] else graph.transpose(k, (0, 3, 1, 2)),
            v := _swap_heads(graph, v),
            mask,
            is_causal=is_causal,
            scale=scale,
            origin=weights.call,
        )
        if guard:
            new = _with_guard(graph, new, v)
        elif needs_nan:
            flags = graph.op("cast", mask, dtype=out.meta.dtype.name)
            top = _swap_heads(graph, graph.op("reduce_max", flags, axes=[3], keep_dims=True))
            new = graph.op("divide", new, top)  # 0 / 0 for such a query
        yield Rewrite({out: graph.reshape(_swap_heads(graph, new), out.shape)}, (*guard, *calls))


def _with_heads(graph: Graph, x: Value, is_one_head: bool) -> Value:
    """Reshape `x` to [batch, heads, rows, columns]."""
    shape = (1,) * (4 - x.ndim) + x.shape
    return graph.reshape(x, (shape[1], 1, *shape[2:]) if is_one_head else shape)


def _swap_heads(graph: Graph, x: Value) -> Value:
    return graph.transpose(x, (0, 2, 1, 3))


def _mask(graph: Graph, found: Mapping[str, Any], weights: Value) -> tuple[Value | None, bool]:
    """The op's `attn_mask` and `is_causal`."""
    mask = found.get("bias") or found.get("is_attended")
    if "is_masked" in found:
        mask = graph.op("logical_not", found["is_masked"])
    if not (mask and mask.constant):
        return mask, False
    values, shape = mask.constant.array(), weights.shape[-2:]
    if is_real(mask):  # never `is_causal`, which would hide a NaN or a huge score that a bias keeps
        return mask if (values != 0).any() else None, False
    is_causal = mask.shape[-2:] == shape and bool((values == np.tri(*shape, dtype=np.bool_)).all())
    return None if is_causal or values.all() else mask, is_causal


def _may_hide_all_keys(mask: Value) -> bool:
    if not mask.constant:
        return True
    values = np.atleast_1d(mask.constant.array())
    return bool((values == -math.inf if is_real(mask) else ~values).all(-1).any())


def _nan_in_hidden_rows(graph: Graph, bias: Value, before: Call) -> Value:
    """bias + max(bias) * 0, which turns a row of -inf into NaN. Layers share one."""
    keys = tuple(range(bias.ndim)[-1:])
    pattern = Op("add", Var("x"), Op("reduce_max", Var("x"), axes=keys, keep_dims=True) * 0)
    for reader in bias.readers:
        is_ready = reader.order < before.order and reader.inputs[0] is bias
        if is_ready and any(matches(pattern, reader)):
            shared: Value = reader.outputs[0]
            return shared
    top = graph.op("reduce_max", bias, axes=keys, keep_dims=True)
    return graph.op("add", bias, graph.op("multiply", top, number_like(top, 0)))


def _with_guard(graph: Graph, out: Value, value: Value) -> Value:
    """torch's guard turns a row of NaN weights into zeros, which gives the sum of 0 * value.

    Any other NaN in `out` comes from a value that is not finite, and there that sum is NaN too.
    """
    terms = graph.op("multiply", value, number_like(value, 0))
    unweighted = graph.op("reduce_sum", terms, axes=[1], keep_dims=True)
    return graph.op("where", graph.op("equal", out, out), out, unweighted)
