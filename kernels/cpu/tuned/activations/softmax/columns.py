"""softmax along any other axis. A tile is `width` neighbouring columns, one to a lane.

Too few columns to fill a vector are folded, and then `width` is above `inner`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...runtime.jit import In, Out, Sums, WideOut, inlined
from ...runtime.thread_pool import Tasks
from ...vector.folding import fold, folded_width, repeat
from ...vector.loops import accumulate, over_vectors, split_range
from ...vector.simd import LANES, advance, load, maximum, read, rounded, store, write
from .steps import shifted_exp, write_gradient, write_probabilities

_WIDEST = 64 * LANES


def tile_width(outer: int, length: int, inner: int, tasks: int) -> int:
    """As wide as leaves a tile for each task, since long runs stream best."""
    if inner < LANES:
        return folded_width(length, inner)
    return min(_WIDEST, inner, LANES * max(1, outer * inner // (tasks * LANES)))


@inlined
def _tile(tile: int, length: int, inner: int, width: int) -> tuple[Any, int]:
    """Where each of a tile's runs starts, and how many columns it has."""
    (outer, across), stride = divmod(tile, -(-inner // width)), max(inner, width)
    slab, left = outer * length * inner, across * width
    return range(slab + left, slab + length * inner, stride), min(width, stride - left)


@inlined
def _own_tiles(task: int, tasks: int, size: int, length: int, inner: int, width: int) -> Any:
    first, last = split_range(size // (length * inner) * -(-inner // width), task, tasks)
    return range(first, last)


@over_vectors
def _running_max(at: int, count: int, _: None, x: In, peaks: WideOut) -> None:
    store(peaks, at, count, maximum(load(peaks, at, count), load(x, at, count)))


@over_vectors
def _add_exps(at: int, count: int, _: None, x: In, out: Out, peaks: WideOut, sums: Sums) -> None:
    accumulate(sums, at, count, shifted_exp(x, out, at, count, peaks))


@Tasks
def forward(task: int, tasks: int, length: int, inner: int, width: int, x: In, out: Out) -> None:
    peaks, inverses = np.full(width, rounded(0, x)), np.full(width, rounded(0, x))
    sums = np.empty(width)
    for tile in _own_tiles(task, tasks, x.size, length, inner, width):
        runs, count = _tile(tile, length, inner, width)
        peaks[:], sums[:] = -math.inf, 0
        for at in runs:
            _running_max(0, min(count, runs.stop - at), None, advance(x, at), peaks)
        for k in range(width - 1, inner - 1, -1):
            write(peaks, k - inner, max(read(peaks, k - inner), read(peaks, k)))
        repeat(peaks, inner)
        for at in runs:
            _add_exps(
                0, min(count, runs.stop - at), None, advance(x, at), advance(out, at), peaks, sums
            )
        fold(sums, inner)
        for k in range(min(count, inner)):
            inverses[k] = 1 / sums[k]
        repeat(inverses, inner)
        for at in runs:
            size = min(count, runs.stop - at)
            write_probabilities(0, size, None, advance(x, at), advance(out, at), peaks, inverses)


@over_vectors
def _add_products(at: int, count: int, _: None, out: In, out_grad: In, sums: Sums) -> None:
    accumulate(sums, at, count, load(out, at, count) * load(out_grad, at, count))


@Tasks
def backward(
    task: int,
    tasks: int,
    length: int,
    inner: int,
    width: int,
    streams: bool,
    out: In,
    out_grad: In,
    x_grad: Out,
) -> None:
    means, sums = np.full(width, rounded(0, out)), np.empty(width)
    for tile in _own_tiles(task, tasks, out.size, length, inner, width):
        runs, count = _tile(tile, length, inner, width)
        sums[:] = 0
        for at in runs:
            size = min(count, runs.stop - at)
            _add_products(0, size, None, advance(out, at), advance(out_grad, at), sums)
        fold(sums, inner)
        for k in range(min(count, inner)):
            means[k] = sums[k]
        repeat(means, inner)
        for at in runs:
            size, run, dy = min(count, runs.stop - at), advance(out, at), advance(out_grad, at)
            write_gradient(0, size, None, run, dy, advance(x_grad, at), means, streams)
