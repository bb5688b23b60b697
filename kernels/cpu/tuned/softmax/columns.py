"""softmax along any other axis. A tile is `width` neighbouring columns, one to a lane."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..jit import In, Out, Sums, WideOut, inlined
from ..loops import accumulate, over_vectors, share
from ..pool import Tasks
from ..simd import LANES, load, maximum, rounded, skip, store
from .steps import shifted_exp, write_gradient, write_probabilities

_WIDEST = 64 * LANES


def tile_width(outer: int, inner: int, tasks: int) -> int:
    """As wide as leaves a tile for each task, since long runs stream best."""
    return min(_WIDEST, inner, LANES * max(1, outer * inner // (tasks * LANES)))


@inlined
def _tile(tile: int, length: int, inner: int, width: int) -> tuple[int, int]:
    """Where a tile starts, and how many columns it has."""
    outer, across = divmod(tile, -(-inner // width))
    return outer * length * inner + across * width, min(width, inner - across * width)


@inlined
def _own_tiles(task: int, tasks: int, size: int, length: int, inner: int, width: int) -> Any:
    first, last = share(size // (length * inner) * -(-inner // width), task, tasks)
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
        start, count = _tile(tile, length, inner, width)
        runs = range(start, start + length * inner, inner)
        for k in range(count):
            peaks[k], sums[k] = -math.inf, 0
        for at in runs:
            _running_max(0, count, None, skip(x, at), peaks)
        for at in runs:
            _add_exps(0, count, None, skip(x, at), skip(out, at), peaks, sums)
        for k in range(count):
            inverses[k] = 1 / sums[k]
        for at in runs:
            write_probabilities(0, count, None, skip(x, at), skip(out, at), peaks, inverses)


@over_vectors
def _add_products(at: int, count: int, _: None, out: In, out_grad: In, sums: Sums) -> None:
    accumulate(sums, at, count, load(out, at, count) * load(out_grad, at, count))


@Tasks
def backward(
    task: int, tasks: int, length: int, inner: int, width: int, out: In, out_grad: In, x_grad: Out
) -> None:
    means, sums = np.full(width, rounded(0, out)), np.empty(width)
    for tile in _own_tiles(task, tasks, out.size, length, inner, width):
        start, count = _tile(tile, length, inner, width)
        runs = range(start, start + length * inner, inner)
        sums[:] = 0
        for at in runs:
            _add_products(0, count, None, skip(out, at), skip(out_grad, at), sums)
        for k in range(count):
            means[k] = sums[k]
        for at in runs:
            write_gradient(
                0, count, None, skip(out, at), skip(out_grad, at), skip(x_grad, at), means
            )
