"""With the weights P = softmax(S) of a block of queries, and G the gradient of its outputs:

dV += Pᵀ G      dP = G Vᵀ      dS = P (dP - Σ P dP)      dQ = scale dS K      dK += scale dSᵀ Q
"""

import functools
from dataclasses import replace
from typing import Any

from placeops.kernels.loops.ir import Loop, Node

from ..generated import copy, elementwise, total
from ..primitives.blas import product
from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from ..views import Strided, padded, scratch_rows
from .attention.blocks import Block, Blocks, products_grad_dtype, rows_of


@Scheduled
def scaled_dot_product_attention_grad(
    schedule: Schedule,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    attn_mask: Buffer | None,
    out_grad: Buffer,
    **attrs: Any,
) -> None:
    if not (value.size and out_grad.size):
        schedule.zero(*schedule.outputs)
        return
    query_grad, key_grad, value_grad, mask_grad = (
        x if x and x.size else None for x in schedule.outputs
    )
    blocks = Blocks(schedule, query, key, attn_mask, **attrs)
    q, k, v, g = map(blocks.by_heads, (query, key, value, out_grad))
    wide, narrow, exponent = blocks.wide, products_grad_dtype(key.dtype), blocks.query_exponent
    score_bytes = (2 + bool(mask_grad) * 3) * wide.itemsize + key.dtype.itemsize + narrow.itemsize
    dims = sum(padded(x.shape[3], x.dtype) for x in (key, value)) * wide.itemsize
    by_slopes = functools.partial(product, schedule, is_tf32=narrow != key.dtype)
    mask_sums = mask_grad and _zeroed_sums(blocks, mask_grad)

    for run in blocks.cut(score_bytes, 2 * dims, 2 * dims):
        heads = run[0].heads
        keys, values = blocks.operand("keys", k[heads]), blocks.operand("values", v[heads])
        same_keys = keys
        if query_grad and narrow != key.dtype:
            same_keys = blocks.operand("keys", k[heads], narrow)
        key_sums = scratch_rows(schedule, "key sums", k[heads].shape, wide)
        value_sums = scratch_rows(schedule, "value sums", v[heads].shape, wide)
        for block in run:
            queries = blocks.operand("queries", block.of(q), exponent=exponent)
            grads = blocks.operand("grads", block.of(g))
            weights = value_grad and blocks.scratch("weights", block, key.dtype)
            slopes = blocks.scratch("slopes", block, narrow)
            scores_grad = mask_grad and blocks.scratch("scores_grad", block, wide)
            blocks.weigh(
                block,
                blocks.products("products", block, queries, keys),
                weights_grad=blocks.products("weights_grad", block, grads, values),
                weights=weights,
                products_grad=slopes,
                scores_grad=scores_grad,
            )
            seen, is_later = slice(block.keys), block is not run[0]
            if weights:
                sums, shift = rows_of(value_sums).cut(2, seen), -blocks.weight_exponent
                product(schedule, weights.mT, grads, sums, exponent=shift, accumulates=is_later)
            if key_grad:
                if narrow != key.dtype:
                    queries = blocks.operand("queries", block.of(q), narrow)
                by_slopes(slopes.mT, queries, rows_of(key_sums).cut(2, seen), accumulates=is_later)
            if query_grad:
                with blocks.result(block.of(blocks.by_heads(query_grad)), narrow) as result:
                    by_slopes(slopes, same_keys.cut(2, seen), result, exponent=exponent)
            if scores_grad and mask_sums:
                _add_to_mask_sums(blocks, block, scores_grad, mask_sums)
        for sums, grad in ((key_sums, key_grad), (value_sums, value_grad)):
            if grad:
                copy(schedule, sums, blocks.by_heads(grad)[heads])
    if mask_sums and mask_grad and mask_sums is not mask_grad:
        copy(schedule, Strided.of(mask_sums), Strided.of(mask_grad))


def _zeroed_sums(blocks: Blocks, mask_grad: Buffer) -> Buffer:
    """The gradient itself, unless it has 16 bits and several blocks may add to one element."""
    view = blocks.by_scores(mask_grad)
    sums = mask_grad
    if mask_grad.dtype != blocks.wide and mask_grad.size < view.size:
        sums = replace(blocks.schedule.scratch(mask_grad.size, blocks.wide), shape=mask_grad.shape)
    blocks.schedule.zero(sums)
    return sums


def _add_to_mask_sums(blocks: Blocks, block: Block, scores_grad: Strided, sums: Buffer) -> None:
    schedule, wide = blocks.schedule, blocks.wide
    target = block.of(blocks.by_scores(sums)).cut(4, slice(block.keys))
    terms = scores_grad.split(2, *target.shape[2:4])
    target = target[tuple(slice(None if step else 1) for step in target.strides)]
    own, added = (scratch_rows(schedule, x, target.shape, wide) for x in ("own", "added"))
    total(schedule, terms, own)
    # A generated kernel may not write what it reads.
    nodes = Node("cast", (0,), wide.name), Node("add", (1, 2), wide.name)
    elementwise(schedule, Loop((sums.dtype.name, wide.name), nodes, (3,)), [target, own, added])
    copy(schedule, added, target)
