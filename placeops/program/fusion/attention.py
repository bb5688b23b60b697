"""Finds scaled_dot_product_attention where a Program spells it in pieces."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from placeops.registry import compute_dtype, float_info

from .graph import Call, Graph, Rewrite, Value, number_like
from .patterns import Number, Op, Var, canonical_op, is_real, matches

_MASKED_SCORE = -1e30
"""A score at or below this counts as masked out: softmax gives it no weight beside others."""
_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_MAX_MASK_DEPTH = 8

_product = Number("scale") * Op(
    "matmul",
    Number("query_scale") * Var("query"),
    Number("key_scale") * Var("key"),
    transpose_x=False,
    transpose_y=Var("transpose_key"),
)
_scores = (
    _product + Var("bias")
    | Op("where", Var("is_attended"), _product, Number("fill"))
    | Op("where", Var("is_masked"), Number("fill"), _product)
    | _product
)
_softmax = Op("softmax", _scores, axis=Var("axis"))
_guarded = Op("where", Op("isnan", Var("weights")), 0, Var("weights"))


class _Mask(NamedTuple):
    value: Value | None = None
    is_causal: bool = False
    may_mask_whole_row: bool = False
    """Whether it may hide every key from a query."""


def recognize_attention(graph: Graph, call: Call) -> Iterator[Rewrite]:
    if call.op.name != "matmul" or call.attrs["transpose_x"] or call.attrs["transpose_y"]:
        return
    out, (weights, value) = call.outputs[0], call.inputs
    if not (weights.producer and out.ndim <= 4 and out.size and is_real(out)):
        return
    guard: tuple[Call, ...] = ()
    for found, calls in matches(_guarded, weights.producer):
        weights, guard = found["weights"], calls
    for found, calls in matches(_softmax, weights.producer) if weights.producer else ():
        query, key, fill = found["query"], found["key"], found.get("fill", -math.inf)
        scale = found["scale"] * found["query_scale"] * found["key_scale"]
        if found["axis"] != weights.ndim - 1 or not (
            0 < scale < math.inf and fill <= _MASKED_SCORE
        ):
            continue
        if any(x.shape[:-2] != out.shape[:-2] for x in (query, key, value)):
            continue
        # Of three axes the first is the batch, unless a transpose has just brought heads there.
        op, _, attrs = canonical_op(query)
        is_one_head = out.ndim == 3 and not (op == "transpose" and attrs["perm"][0])
        mask = _mask(graph, found, weights)
        masks = mask.value and _with_heads(graph, mask.value, is_one_head)
        q, k, v = (_with_heads(graph, x, is_one_head) for x in (query, key, value))
        new = graph.fused(
            "scaled_dot_product_attention",
            _swap_heads(graph, q),
            _swap_heads(graph, k) if found["transpose_key"] else graph.transpose(k, (0, 3, 1, 2)),
            v := _swap_heads(graph, v),
            masks,
            is_causal=mask.is_causal,
            scale=scale,
            origin=weights.call,
        )
        if masks and mask.may_mask_whole_row and not (guard and fill == -math.inf):
            new = _fill_fully_masked_rows(graph, new, masks, v, fill)
        yield Rewrite({out: graph.reshape(_swap_heads(graph, new), out.shape)}, (*guard, *calls))


def _with_heads(graph: Graph, x: Value, is_one_head: bool) -> Value:
    """Reshape `x` to [batch, heads, rows, columns]."""
    shape = (1,) * (4 - x.ndim) + x.shape
    return graph.reshape(x, (shape[1], 1, *shape[2:]) if is_one_head else shape)


def _swap_heads(graph: Graph, x: Value) -> Value:
    return graph.transpose(x, (0, 2, 1, 3))


def _mask(graph: Graph, found: Mapping[str, Any], weights: Value) -> _Mask:
    mask = found.get("bias") or found.get("is_attended")
    if "is_masked" in found:
        mask = graph.op("logical_not", found["is_masked"])
    if mask is None:
        return _Mask()
    if not mask.constant:
        return _Mask(
            mask, may_mask_whole_row="bias" not in found or not _bounds(mask, _MAX_MASK_DEPTH)
        )
    values = np.atleast_2d(mask.constant.array())
    if "bias" in found:
        values = values.astype(compute_dtype(values.dtype), copy=False)
        unmasked, masked, is_minus_inf = values == 0, values <= _MASKED_SCORE, values == -math.inf
    else:
        unmasked, masked, is_minus_inf = values, ~values, ~values
    if unmasked.all():
        return _Mask()
    is_whole = values.shape[-2:] == weights.shape[-2:]
    if is_whole and np.where(np.tri(*weights.shape[-2:], dtype=np.bool_), unmasked, masked).all():
        return _Mask(is_causal=True)
    return _Mask(mask, may_mask_whole_row=bool(is_minus_inf.all(-1).any()))


def _bounds(value: Value, depth: int) -> tuple[float, float] | None:
    """Finite bounds on a value, if it is plain arithmetic on constants and on 0/1 flags."""
    op, inputs, _ = canonical_op(value) if depth else ("", (), {})
    if value.constant:
        array = value.constant.array()
        ends = [float(array.min()), float(array.max())] if array.size else [0]
    elif not is_real(value):
        ends = [0, 1]
    elif op in ("cast", "expand", "reshape", "slice", "transpose", "where", *_ARITHMETIC):
        parts = [_bounds(x, depth - 1) or (math.nan,) for x in inputs[op == "where" :]]
        if op in _ARITHMETIC:
            ends = list(itertools.starmap(_ARITHMETIC[op], itertools.product(*parts)))
        else:
            ends = list(itertools.chain(*parts))
    else:
        return None
    largest = float(float_info(value.meta.dtype).max) if is_real(value) else math.inf
    return (min(ends), max(ends)) if all(abs(x) <= largest for x in ends) else None


def _fill_fully_masked_rows(
    graph: Graph, out: Value, mask: Value, value: Value, fill: float
) -> Value:
    """A query that sees no key gets zeros from the op, as it does from torch's guard.

    But softmax makes NaN of a row of -inf, and equal weights of a row of any other one number.
    """
    is_bias = is_real(mask)
    scores = mask if is_bias else graph.op("cast", mask, dtype=out.meta.dtype.name)
    top = graph.op("reduce_max", scores, axes=[3], keep_dims=True)
    is_fully_masked = graph.op("equal", top, number_like(top, -math.inf if is_bias else 0))
    if fill == -math.inf:
        row = number_like(out, math.nan)
    else:
        row = graph.op("reduce_mean", value, axes=[1], keep_dims=True)
    return graph.op("where", _swap_heads(graph, is_fully_masked), row, out)
