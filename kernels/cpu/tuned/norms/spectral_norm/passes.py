"""The passes over the weight, which is [outer, height, inner] in memory; W has `height` rows.

One pass makes both products of an iteration. For a block of columns it finds t = Wᵀu, and then,
while the block is in cache, that block's share of p = W t. The norms are divided out afterwards.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...runtime.jit import In, Out, Sums, WideIn, WideOut, helper
from ...runtime.thread_pool import Tasks
from ...vector.loops import BLOCK, PREFETCH_DISTANCE, accumulate, over_vectors, split_range
from ...vector.scratch import scratch_row
from ...vector.simd import (
    LANES,
    advance,
    horizontal_sum,
    load,
    prefetch,
    read,
    rounded,
    write,
    zeros,
)
from ...vector.streaming import split_vectors, store_output

_TILE_ROWS = 8


@over_vectors
def _add_products(at: int, count: int, sums: Any, a: Any, b: Any) -> Any:
    return sums + load(a, at, count) * load(b, at, count)


@helper
def _dot(a: Any, b: Any, length: int) -> float:
    result = 0.0
    for start in range(0, length, BLOCK):
        result += horizontal_sum(_add_products(start, min(start + BLOCK, length), zeros(a), a, b))
    return result


@over_vectors
def _add_tile(
    at: int,
    count: int,
    dots: Any,
    tile: In,
    grads: In,
    rows: int,
    stride: int,
    u: WideIn,
    sums: Sums,
) -> Any:
    """sums += tileᵀ u. Also adds up tile * grads, if there are any."""
    column = zeros(tile)
    for row in range(rows):
        prefetch(tile, (row + rows) * stride + at)
        values = load(tile, row * stride + at, count)
        column += values * read(u, row)
        if grads.size > 0:
            prefetch(grads, (row + rows) * stride + at)
            dots += values * load(grads, row * stride + at, count)
    accumulate(sums, at, count, column)
    return dots


@over_vectors
def _add_four(at: int, count: int, sums: Any, rows: Any, t: WideOut) -> Any:
    right = load(t, at, count)
    return (
        sums[0] + load(rows[0], at, count) * right,
        sums[1] + load(rows[1], at, count) * right,
        sums[2] + load(rows[2], at, count) * right,
        sums[3] + load(rows[3], at, count) * right,
    )


@helper
def _multiply_rows(block: In, height: int, stride: int, width: int, t: WideOut, p: Sums) -> None:
    """p += block t. Four rows hide the latency; the last repeats if they run out."""
    none, last = zeros(block), height - 1
    for row in range(0, height, 4):
        rows = (
            advance(block, row * stride),
            advance(block, min(row + 1, last) * stride),
            advance(block, min(row + 2, last) * stride),
            advance(block, min(row + 3, last) * stride),
        )
        sums = _add_four(0, width, (none, none, none, none), rows, t)
        totals = (
            horizontal_sum(sums[0]),
            horizontal_sum(sums[1]),
            horizontal_sum(sums[2]),
            horizontal_sum(sums[3]),
        )
        for k in range(min(4, height - row)):
            write(p, row + k, read(p, row + k) + totals[k])


@Tasks
def sweep_blocks(
    task: int,
    tasks: int,
    inner: int,
    block: int,
    multiplies: bool,
    weight: In,
    out_grad: In,
    u: WideIn,
    t: WideOut,
    partials: Sums,
) -> None:
    """`partials` is [tasks, height + 1]: each task's share of p, and of Σ weight * out_grad."""
    height, per_slab = u.size, -(-inner // block)
    own, sums = (
        advance(partials, task * (height + 1)),
        scratch_row(max(block, LANES), partials.dtype),
    )
    ts, tile_rows = scratch_row(sums.size, t.dtype), max(_TILE_ROWS, 256 // block)
    own[: height + 1], ts[:] = 0, 0
    first, last = split_range(t.size // inner * per_slab, task, tasks)
    for number in range(first, last):
        slab, column = number // per_slab, number % per_slab * block
        top, width = slab * height * inner + column, min(block, inner - column)
        reach, grads = width, out_grad
        # Short rows are read as whole vectors. The lanes that stray into the next row are dropped.
        if inner < LANES and top + height * inner + LANES <= weight.size:
            reach, grads = LANES, out_grad[:0]
            if out_grad.size:
                own[height] += _dot(advance(weight, top), advance(out_grad, top), height * inner)
        sums[:] = 0
        for row in range(0, height, tile_rows):
            at, rows = top + row * inner, min(tile_rows, height - row)
            tile, left = advance(weight, at), advance(u, row)
            own[height] += horizontal_sum(
                _add_tile(
                    0, reach, zeros(weight), tile, advance(grads, at), rows, inner, left, sums
                )
            )
        for k in range(width):
            write(ts, k, read(sums, k))
            write(t, slab * inner + column + k, read(sums, k))
        if multiplies:
            _multiply_rows(advance(weight, top), height, inner, reach, ts, own)


@Tasks
def sweep_rows(
    task: int,
    tasks: int,
    multiplies: bool,
    weight: In,
    out_grad: In,
    u: WideIn,
    t: WideOut,
    partials: Sums,
) -> None:
    """The same for inner = 1, where memory holds Wᵀ and a block is a few of its rows."""
    height = u.size
    own = advance(partials, task * (height + 1))
    own[: height + 1] = 0
    first, last = split_range(t.size, task, tasks)
    for start in range(first, last, _TILE_ROWS):
        rows, tile = min(_TILE_ROWS, last - start), advance(weight, start * height)
        for row in range(rows):
            t[start + row] = _dot(advance(tile, row * height), u, height)
        if multiplies:
            _add_tile(
                0, height, zeros(weight), tile, out_grad[:0], rows, height, advance(t, start), own
            )
        if out_grad.size:
            own[height] += _dot(tile, advance(out_grad, start * height), rows * height)


@Tasks
def update_vectors(
    task: int,
    tasks: int,
    iterates: bool,
    eps: float,
    t: WideIn,
    partials: Sums,
    u: WideOut,
    v: WideOut,
    results: Sums,
) -> None:
    """Update u and v. `results` gets sigma, or NaN if the range was strained, and the dot."""
    height, bound = u.size, 2.0 ** (np.finfo(rounded(0, u)).maxexp * 0.45)
    for start in range(height + 1, partials.size, height + 1):
        for k in range(height + 1):
            partials[k] += partials[start + k]
    t_norm = math.sqrt(_dot(t, t, t.size))
    in_range = 1 / bound < t_norm < bound
    if iterates:
        p_norm = math.sqrt(_dot(partials, partials, height))
        in_range &= 1 / bound < p_norm / t_norm < bound and 1 / bound**2 < p_norm
        v_factor = 1 / (t_norm + eps)
        u_factor = v_factor / (p_norm * v_factor + eps)
        for k in range(v.size):
            write(v, k, read(t, k) * v_factor)
        for k in range(height):
            write(u, k, read(partials, k) * u_factor)
        u_norm, v_norm = p_norm * u_factor, t_norm * v_factor
        sigma = u_norm * (p_norm * v_factor)
    else:
        u_norm, v_norm = math.sqrt(_dot(u, u, height)), math.sqrt(_dot(v, v, v.size))
        sigma = _dot(t, v, t.size)
    in_range &= 2.0**-12 < u_norm < 2.0**12 and 2.0**-12 < v_norm < 2.0**12
    results[0] = sigma if in_range and 1 / bound < abs(sigma) < bound else math.nan
    results[1] = partials[height]


@over_vectors
def _scale(
    at: int, count: int, _: None, source: In, target: Out, factor: Any, streams: bool
) -> None:
    prefetch(source, at + PREFETCH_DISTANCE)
    store_output(target, at, count, load(source, at, count) * factor, streams)


@Tasks
def write_out(task: int, tasks: int, streams: bool, sigma: float, weight: In, out: Out) -> None:
    start, stop = split_vectors(weight.size, task, tasks)
    _scale(start, stop, None, weight, out, rounded(1 / sigma, weight), streams)


@over_vectors
def _project(
    at: int,
    count: int,
    _: None,
    source: In,
    target: Out,
    right: WideIn,
    left: Any,
    factor: Any,
    streams: bool,
) -> None:
    prefetch(source, at + PREFETCH_DISTANCE)
    projected = load(source, at, count) - load(right, at, count) * left
    store_output(target, at, count, projected * factor, streams)


@Tasks
def write_gradient(
    task: int,
    tasks: int,
    inner: int,
    streams: bool,
    sigma: float,
    projection: float,
    out_grad: In,
    left: WideIn,
    right: WideIn,
    weight_grad: Out,
) -> None:
    """(out_grad - projection * left rightᵀ) / sigma, a run of `inner` elements at a time."""
    first, last = split_range(out_grad.size // inner, task, tasks)
    slab, row, factor = first // left.size, first % left.size, rounded(1 / sigma, out_grad)
    for run in range(first, last):
        source = advance(out_grad, run * inner)
        target = advance(weight_grad, run * inner)
        rights = advance(right, slab * inner)
        # A short run is written as a whole vector, where the runs after it will put the rest right.
        spills = inner < LANES <= min((last - run) * inner, rights.size)
        _project(
            0,
            LANES if spills else inner,
            None,
            source,
            target,
            rights,
            rounded(projection * read(left, row), left),
            factor,
            streams,
        )
        row += 1
        if row == left.size:
            slab, row = slab + 1, 0
