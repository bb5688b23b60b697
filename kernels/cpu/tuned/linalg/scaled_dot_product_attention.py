"""Attention with an online softmax, as in FlashAttention: only ROWS by _KEYS scores ever exist.

For each query it keeps the largest score so far, the sum of exp(score - largest), and the mean of
the values under those weights. Unlike FlashAttention's sum of the values, a mean cannot overflow.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from placeops.kernels.common import broadcast_strides, ceil_div
from placeops.opdefs.linalg.scaled_dot_product_attention import factors, scores_shape
from placeops.registry import Array, StagedCall, TensorMeta

from ..runtime.jit import Bools, In, Out, helper
from ..runtime.memory import FLOAT32, with_output
from ..runtime.pointers import Table, divide
from ..runtime.thread_pool import Tasks
from ..vector.loops import BLOCK, over_vectors, split_range
from ..vector.scratch import scratch_row
from ..vector.simd import (
    LANES,
    Vector,
    advance,
    horizontal_max,
    horizontal_sum,
    load,
    maximum,
    read,
    store,
    write,
    zeros,
)
from ..vector.special import exp_nonpositive
from .gemm.epilogue import ABSENT, advance_if_present, identity_epilogue
from .gemm.microkernel import PANEL, ROWS, multiply_tile
from .gemm.packing import SQUARE, pack, whole_vectors
from .gemm.partition import tasks_for
from .gemm.widening import in_float32

_KEYS = 256
_NO_BOOLS = np.empty(0, np.bool_)
_MODERATE = 2.0**60
_HIDDEN = -16 * _MODERATE
"""With moderate scores, a key with this bias has no weight beside one with a moderate bias."""


@over_vectors
def _scale(at: int, count: int, _: None, source: In, by: float, target: Out) -> None:
    store(target, at, count, load(source, at, count) * by)


@over_vectors
def _add(at: int, count: int, _: None, source: In, target: Out) -> None:
    store(target, at, count, load(target, at, count) + load(source, at, count))


@over_vectors
def _add_squares(at: int, count: int, sums: Vector, source: In) -> Vector:
    terms = load(source, at, count)
    return sums + terms * terms


@helper
def _norm(source: In, count: int) -> float:
    return math.sqrt(horizontal_sum(_add_squares(0, count, zeros(source), source)))


@helper
def _multiply(
    height: int,
    a: Any,
    terms: int,
    b: Any,
    columns: int,
    work: Any,
    addend: In,
    out: Out,
    pitch: int,
) -> None:
    """`a` comes with the stride of its rows, and the packed `b` with the depth of its panels."""
    rows, one_run = work
    for r in range(ROWS):
        rows[r] = min(r, height - 1) * a[1]
    for left in range(0, columns, PANEL):
        width, target = min(columns - left, PANEL), advance(out, left)
        for k in range(0, terms, _KEYS):  # a longer chain of sums would lose accuracy
            source, length = advance(a[0], k), min(terms - k, _KEYS)
            panel = advance(b[0], left * b[1] + k * whole_vectors(width))
            epilogue = identity_epilogue(target if k else advance_if_present(addend, left), target)
            multiply_tile(
                height, width, source, rows, one_run, length, panel, panel, 0, epilogue, pitch
            )


@helper
def _mask(scores: Out, count: int, bias: In, visible: Bools, at: int, step: int) -> None:
    """At most one of the masks is present. Its row starts at `at`, and `step` is 0 or 1."""
    if bias.size and step:
        _add(0, count, None, advance(bias, at), scores)
    elif bias.size:
        _add(0, count, None, bias[at], scores)
    elif visible.size:
        shown, hidden = advance(visible, at), np.float32(-math.inf)
        for k in range(np.uint64(count)):
            scores[k] = scores[k] if shown[k if step else np.uint64(0)] else hidden


@helper
def _sees_a_key(count: int, bias: In, visible: Bools, at: int, step: int) -> bool:
    seen = 0
    if bias.size:
        for k in range(count):
            seen += bias[at + k * step] != -math.inf
    elif visible.size:
        for k in range(count):
            seen += visible[at + k * step]
    return seen > 0 or bias.size + visible.size == 0


@helper
def _weighted_keys(bias: In, count: int, top: float) -> int:
    """How many keys are left without the last ones, to which the bias leaves no weight.

    `top` is the largest score of the earlier blocks. This block's scores must be moderate.
    """
    used = count
    while used >= LANES:
        if horizontal_sum(maximum(load(bias, used - LANES, LANES), _HIDDEN) - _HIDDEN) != 0:
            break
        used -= LANES
    while used and bias[used - 1] <= _HIDDEN:
        used -= 1
    return used if top > -_MODERATE or (used and bias[used - 1] > -_MODERATE) else count


@helper
def _softmax(
    scores: Out, seen: int, count: int, top: float, total: float
) -> tuple[float, float, float]:
    """Turn `count` scores into weights. All but the first `seen` are hidden.

    Gives the new largest score and sum, and the share of that sum which the earlier keys have.
    """
    for k in range(seen, whole_vectors(count)):
        scores[np.uint64(k)] = -math.inf
    tops = zeros(scores) + top
    for at in range(0, count, LANES):
        tops = maximum(tops, load(scores, at, LANES))
    new_top, sums = horizontal_max(tops), zeros(scores)
    shift = 0.0 if new_top == -math.inf else new_top
    for at in range(0, count, LANES):
        powers = exp_nonpositive(load(scores, at, LANES) - shift)
        store(scores, at, LANES, powers)
        sums += powers
    earlier = total * (0.0 if top == -math.inf else math.exp(top - shift))
    total = earlier + horizontal_sum(sums)
    inverse = 1 / total if total else 0.0
    _scale(0, whole_vectors(count), None, scores, inverse, scores)
    return new_top, total, earlier * inverse


@Tasks.for_dtypes("float32")
def _attend(
    task: int,
    tasks: int,
    sizes: Table,
    mask_strides: Table,
    query_scale: float,
    score_scale: float,
    query: In,
    key: In,
    value: In,
    bias: In,
    visible: Bools,
    out: Out,
) -> None:
    batch, queries, heads, dim = sizes[0], sizes[1], sizes[2], sizes[3]
    keys, kv_heads, value_dim, parts = sizes[4], sizes[5], sizes[6], sizes[7]
    is_causal, block = sizes[8], min(_KEYS, whole_vectors(keys))
    bias_may_hide = bias.size > 0 and mask_strides[3] == 1 and not is_causal
    packed_keys = scratch_row(block * dim, np.float32)
    packed_values = scratch_row(block * whole_vectors(value_dim), np.float32)
    scores, scaled = scratch_row(ROWS * block, np.float32), scratch_row(ROWS * dim, np.float32)
    square = scratch_row(SQUARE, np.float32)
    work = np.empty(ROWS, np.int64), np.zeros(1, np.int64)
    tops, sums, pitch = np.empty(queries), np.empty(queries), heads * value_dim
    first, last = split_range(batch * heads * parts, task, tasks)
    for item in range(first, last):
        rest, turn = divide(item, parts)
        sample, head = divide(rest, heads)
        own_query = advance(query, (sample * queries * heads + head) * dim)
        own_out = advance(out, (sample * queries * heads + head) * value_dim)
        own_mask = sample * mask_strides[0] + head * mask_strides[1]
        tops[:], sums[:] = -math.inf, 0.0
        for start in range(0, keys, block):
            count = min(keys - start, block)
            at = (sample * keys + start) * kv_heads + head // (heads // kv_heads)
            pack(advance(key, at * dim), kv_heads * dim, True, dim, 1, count, square, packed_keys)
            values, stride = advance(value, at * value_dim), kv_heads * value_dim
            pack(values, stride, False, count, 1, value_dim, square, packed_values)
            # A hidden value that is not finite still gives NaN, so it must not be skipped.
            size = count * whole_vectors(value_dim)
            skips = (is_causal or bias_may_hide) and _norm(packed_values, size) < math.inf
            size = whole_vectors(count) * dim if bias_may_hide else 0
            key_norm = _norm(packed_keys, size) * abs(score_scale)
            # The parts take turns, since later queries of a causal call have more to do.
            for row in range(turn * ROWS, queries, parts * ROWS):
                height, target = min(queries - row, ROWS), advance(own_out, row * pitch)
                used = min(count, row + height - start) if skips and is_causal else count
                if used <= 0:
                    continue
                for r in range(height):
                    source = advance(own_query, (row + r) * heads * dim)
                    _scale(0, dim, None, source, query_scale, advance(scaled, r * dim))
                mask_at = own_mask + row * mask_strides[2] + start * mask_strides[3]
                if skips and bias_may_hide:
                    needed = 0
                    for r in range(height):
                        own_bias = advance(bias, mask_at + r * mask_strides[2])
                        needed = max(needed, _weighted_keys(own_bias, count, tops[row + r]))
                    # No score is larger than the product of the norms.
                    if needed < count and _norm(scaled, height * dim) * key_norm < _MODERATE:
                        used = needed
                    if not used:
                        continue
                columns = whole_vectors(min(count, -(-used // PANEL) * PANEL))
                a, b = (scaled, dim), (packed_keys, dim)
                _multiply(height, a, dim, b, columns, work, out[:0], scores, block)
                for r in range(height):
                    line, position = advance(scores, r * block), row + r
                    if score_scale != 1:
                        _scale(0, used, None, line, score_scale, line)
                    _mask(line, used, bias, visible, mask_at + r * mask_strides[2], mask_strides[3])
                    seen = max(min(used, position + 1 - start), 0) if is_causal else used
                    tops[position], sums[position], share = _softmax(
                        line, seen, used, tops[position], sums[position]
                    )
                    if start:
                        so_far = advance(target, r * pitch)
                        _scale(0, value_dim, None, so_far, share, so_far)
                a, b, addend = (scores, block), (packed_values, count), target if start else out[:0]
                _multiply(height, a, used, b, value_dim, work, addend, target, pitch)
        for row in range(turn * ROWS, queries, parts * ROWS):
            for position in range(row, min(row + ROWS, queries)):
                seen = min(keys, position + 1) if is_causal else keys
                at = own_mask + position * mask_strides[2]
                # Scores that are all -inf give NaN, unless the mask made them so.
                if sums[position] == 0 and _sees_a_key(seen, bias, visible, at, mask_strides[3]):
                    target = advance(own_out, position * pitch)
                    _scale(0, value_dim, None, target, math.nan, target)


@over_vectors
def _add_products(at: int, count: int, sums: Vector, a: In, b: In) -> Vector:
    return sums + load(a, at, count) * load(b, at, count)


@over_vectors
def _add_weighted(
    at: int, count: int, _: None, weights: In, rows: int, values: In, stride: int, out: Out
) -> None:
    """out += weights @ values, in four chains of sums so that none waits for another."""
    s0 = s1 = s2 = s3 = zeros(out)
    for k in range(0, rows - 3, 4):
        s0 += load(values, k * stride + at, count) * read(weights, k)
        s1 += load(values, (k + 1) * stride + at, count) * read(weights, k + 1)
        s2 += load(values, (k + 2) * stride + at, count) * read(weights, k + 2)
        s3 += load(values, (k + 3) * stride + at, count) * read(weights, k + 3)
    for k in range(rows & -4, rows):
        s0 += load(values, k * stride + at, count) * read(weights, k)
    store(out, at, count, load(out, at, count) + ((s0 + s1) + (s2 + s3)))


@Tasks.for_dtypes("float32")
def _decode(
    task: int,
    tasks: int,
    sizes: Table,
    mask_strides: Table,
    query_scale: float,
    score_scale: float,
    query: In,
    key: In,
    value: In,
    bias: In,
    visible: Bools,
    out: Out,
) -> None:
    """`_attend` for one query. It reads each key and value once, so packing would not pay."""
    batch, heads, dim, keys = sizes[0], sizes[2], sizes[3], sizes[4]
    kv_heads, value_dim, step = sizes[5], sizes[6], mask_strides[3]
    seen = 1 if sizes[8] else keys
    scores, scaled = scratch_row(_KEYS, np.float32), scratch_row(dim, np.float32)
    first, last = split_range(batch * heads, task, tasks)
    for item in range(first, last):
        sample, head = divide(item, heads)
        own_mask = sample * mask_strides[0] + head * mask_strides[1]
        mean, top, total = out[item * value_dim : (item + 1) * value_dim], -math.inf, 0.0
        mean[:] = 0
        _scale(0, dim, None, advance(query, item * dim), query_scale, scaled)
        for start in range(0, keys, _KEYS):
            count = min(keys - start, _KEYS)
            at = (sample * keys + start) * kv_heads + head // (heads // kv_heads)
            for k in range(count):
                own_key = advance(key, (at + k * kv_heads) * dim)
                write(scores, k, horizontal_sum(_add_products(0, dim, zeros(key), scaled, own_key)))
            if score_scale != 1:
                _scale(0, count, None, scores, score_scale, scores)
            _mask(scores, count, bias, visible, own_mask + start * step, step)
            top, total, share = _softmax(
                scores, max(min(seen - start, count), 0), count, top, total
            )
            _scale(0, value_dim, None, mean, share, mean)
            values = advance(value, at * value_dim)
            _add_weighted(0, value_dim, None, scores, count, values, kv_heads * value_dim, mean)
        if total == 0 and _sees_a_key(seen, bias, visible, own_mask, step):
            _scale(0, value_dim, None, mean, math.nan, mean)


@in_float32
def scaled_dot_product_attention(
    out: TensorMeta,
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    attn_mask: TensorMeta | None,
    *,
    is_causal: bool,
    scale: float | None,
) -> StagedCall:
    batch, queries, heads, dim = query.shape
    scores = scores_shape(query, key)
    flops = math.prod(scores) * (2 * (dim + value.shape[3]) + 64)
    tasks = tasks_for(flops, 2 * (query.size + key.size * heads // key.shape[2]))
    parts = min(ceil_div(tasks, batch * heads), ceil_div(queries, 8 * ROWS))
    sizes = *query.shape, *value.shape[1:], parts, is_causal
    strides = broadcast_strides(attn_mask.shape if attn_mask else (), scores)
    tables = (np.array(each, np.int64) for each in (sizes, strides))
    kernel = _decode if queries == 1 and dim <= BLOCK else _attend
    attend = kernel.bind(
        FLOAT32, min(tasks, batch * heads * parts), *tables, *factors(query, scale)
    )
    is_bool = attn_mask is not None and attn_mask.dtype == bool

    def launch(query: Array, key: Array, value: Array, mask: Array, out: Array) -> None:
        masks = (ABSENT, mask) if is_bool else (ABSENT if mask is None else mask, _NO_BOOLS)
        attend(query, key, value, *masks, out)

    return with_output(out, launch, is_recordable=True)
