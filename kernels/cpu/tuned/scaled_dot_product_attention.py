"""Attention with an online softmax, as in FlashAttention: only ROWS by _KEYS scores ever exist.

For each query it keeps the largest score so far, and the sums of exp(score - largest) and of those
times the values. A block of keys that raises the largest scales both sums down.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.kernels.common import broadcast_strides, ceil_div
from placeops.opdefs.scaled_dot_product_attention import factor, scores_shape
from placeops.registry import Array, TensorMeta

from .gemm.epilogue import ABSENT
from .gemm.microkernel import PANEL, ROWS, multiply_tile
from .gemm.packing import FLOAT32, SQUARE, pack, whole_vectors
from .gemm.partition import tasks_for
from .gemm.widening import in_float32
from .jit import Bools, In, Out, helper
from .loops import over_vectors, share
from .operands import scratch_row
from .pool import Tasks
from .primitives.pointers import Table, divide
from .simd import LANES, Vector, largest, load, maximum, skip, store, total, zeros
from .special import exp

_KEYS = 256
_NO_BOOLS = np.empty(0, np.bool_)


@over_vectors
def _scale(at: int, count: int, _: None, source: In, by: float, target: Out) -> None:
    store(target, at, count, load(source, at, count) * by)


@over_vectors
def _add(at: int, count: int, _: None, source: In, target: Out, decay: float) -> None:
    store(target, at, count, load(target, at, count) * decay + load(source, at, count))


@over_vectors
def _poison(at: int, count: int, terms: Vector, source: In) -> Vector:
    return terms + 0 * load(source, at, count)


@helper
def _multiply(
    height: int, a: In, stride: int, depth: int, b: In, columns: int, work: Any, out: Out
) -> None:
    """`out` gets a tile for each panel of the packed b."""
    rows, one_run = work
    for r in range(ROWS):
        rows[r] = min(r, height - 1) * stride
    for left in range(0, columns, PANEL):
        panel, width = skip(b, left * depth), min(columns - left, PANEL)
        multiply_tile(
            height, width, a, rows, one_run, depth, panel, panel, 0, skip(out, left * ROWS)
        )


@helper
def _exponentiate(scores: Out, seen: int, count: int, top: float) -> tuple[float, float, float]:
    """Of `count` scores, all but the first `seen` are hidden.

    Gives the new largest score, the factor for the earlier sums, and the sum of the new terms.
    """
    for k in range(seen, whole_vectors(count)):
        scores[np.uint64(k)] = -math.inf
    tops = zeros(scores) + top
    for at in range(0, count, LANES):
        tops = maximum(tops, load(scores, at, LANES))
    new_top, sums = largest(tops), zeros(scores)
    shift = 0.0 if new_top == -math.inf else new_top
    for at in range(0, count, LANES):
        powers = exp(load(scores, at, LANES) - shift)
        store(scores, at, LANES, powers)
        sums += powers
    decay = 0.0 if top == -math.inf else math.exp(top - shift)
    return new_top, decay, total(sums)


@Tasks.for_dtypes("float32")
def _attend(
    task: int,
    tasks: int,
    sizes: Table,
    mask_strides: Table,
    scale: float,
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
    packed_keys = scratch_row(block * dim, np.float32)
    packed_values = scratch_row(block * whole_vectors(value_dim), np.float32)
    tiles = scratch_row(ROWS * (max(block, value_dim) + PANEL), np.float32)
    scores, scaled = scratch_row(ROWS * block, np.float32), scratch_row(ROWS * dim, np.float32)
    square, work = (
        scratch_row(SQUARE, np.float32),
        (np.empty(ROWS, np.int64), np.zeros(1, np.int64)),
    )
    tops, sums, decays = np.empty(queries), np.empty(queries), np.empty(ROWS)
    first, last = share(batch * heads * parts, task, tasks)
    for item in range(first, last):
        rest, part = divide(item, parts)
        sample, head = divide(rest, heads)
        for start in range(0, keys, block):
            count = min(keys - start, block)
            at = (sample * keys + start) * kv_heads + head // (heads // kv_heads)
            pack(skip(key, at * dim), kv_heads * dim, True, dim, 1, count, square, packed_keys)
            values, stride = skip(value, at * value_dim), kv_heads * value_dim
            pack(values, stride, False, count, 1, value_dim, square, packed_values)
            # A hidden value that is not finite still gives NaN, so it must not be skipped.
            size = count * whole_vectors(value_dim) if is_causal else 0
            skips = is_causal and total(_poison(0, size, zeros(value), packed_values)) == 0
            # The parts take turns, since later queries of a causal call have more to do.
            for row in range(part * ROWS, queries, parts * ROWS):
                height = min(queries - row, ROWS)
                used = min(count, row + height - start) if skips else count
                if used <= 0:
                    continue
                at = (sample * queries + row) * heads + head
                for r in range(height):
                    _scale(
                        0, dim, None, skip(query, (at + r * heads) * dim), scale, scaled[r * dim :]
                    )
                columns = min(count, -(-used // PANEL) * PANEL)
                _multiply(height, scaled, dim, dim, packed_keys, columns, work, tiles)
                for r in range(height):
                    line, position = skip(scores, r * block), row + r
                    for k in range(0, used, LANES):
                        tile = (k & -PANEL) * ROWS + r * PANEL + (k & PANEL - 1)
                        store(line, k, LANES, load(tiles, tile, LANES))
                    step = mask_strides[3]
                    mask_at = sample * mask_strides[0] + head * mask_strides[1] + start * step
                    mask_at += position * mask_strides[2]
                    if bias.size and step:
                        _add(0, used, None, skip(bias, mask_at), line, 1.0)
                    elif bias.size:
                        for k in range(used):
                            line[k] += bias[mask_at]
                    elif visible.size:
                        shown = skip(visible, mask_at)
                        for k in range(used):
                            hidden = not shown[np.uint64(k if step else 0)]
                            line[np.uint64(k)] = (
                                np.float32(-math.inf) if hidden else line[np.uint64(k)]
                            )
                    seen = max(min(used, position + 1 - start), 0) if is_causal else used
                    top, earlier = (tops[position], sums[position]) if start else (-math.inf, 0.0)
                    tops[position], decays[r], added = _exponentiate(line, seen, used, top)
                    sums[position] = earlier * decays[r] + added
                for left in range(0, value_dim, PANEL):
                    panel, width = skip(packed_values, left * count), min(value_dim - left, PANEL)
                    _multiply(height, scores, block, used, panel, width, work, tiles)
                    for r in range(height):
                        target = skip(out, (at + r * heads) * value_dim + left)
                        if start:
                            _add(0, width, None, skip(tiles, r * PANEL), target, decays[r])
                        else:
                            _scale(0, width, None, skip(tiles, r * PANEL), 1.0, target)
        for row in range(part * ROWS, queries, parts * ROWS):
            for position in range(row, min(row + ROWS, queries)):
                is_blind = sums[position] == 0 and bias.size + visible.size > 0
                target = skip(out, ((sample * queries + position) * heads + head) * value_dim)
                _scale(0, value_dim, None, target, 1.0 if is_blind else 1 / sums[position], target)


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
) -> Callable[..., None]:
    batch, queries, heads, dim = query.shape
    scores = scores_shape(query, key)
    flops = math.prod(scores) * (2 * (dim + value.shape[3]) + 64)
    tasks = tasks_for(flops, 2 * (query.size + key.size * heads // key.shape[2]))
    parts = min(ceil_div(tasks, batch * heads), ceil_div(queries, 8 * ROWS))
    sizes = *query.shape, *value.shape[1:], parts, is_causal
    strides = broadcast_strides(attn_mask.shape if attn_mask else (), scores)
    tables = (np.array(each, np.int64) for each in (sizes, strides))
    attend = _attend.bind(FLOAT32, min(tasks, batch * heads * parts), *tables, factor(query, scale))
    is_bool = attn_mask is not None and attn_mask.dtype == bool

    def launch(query: Array, key: Array, value: Array, mask: Array, out: Array) -> None:
        masks = (ABSENT, mask) if is_bool else (ABSENT if mask is None else mask, _NO_BOOLS)
        attend(query, key, value, *masks, out)

    return launch
