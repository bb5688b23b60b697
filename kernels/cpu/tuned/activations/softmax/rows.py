"""softmax along the last axis. A row stays in cache for all of its passes."""

from __future__ import annotations

import math
from typing import Any

from ...runtime.jit import In, Out
from ...runtime.thread_pool import Tasks
from ...vector.loops import BLOCK, PREFETCH_DISTANCE, over_vectors, split_range
from ...vector.simd import (
    advance,
    horizontal_max,
    horizontal_sum,
    load,
    mask_tail,
    maximum,
    prefetch,
    rounded,
    where,
    zeros,
)
from .steps import shifted_exp, write_gradient, write_probabilities


@over_vectors
def _running_max(at: int, count: int, peaks: Any, x: In) -> Any:
    inside = mask_tail(zeros(x) + 1, count) > 0
    return maximum(peaks, where(inside, load(x, at, count), -math.inf))


@over_vectors
def _add_exps(at: int, count: int, state: Any, x: In, out: Out, peak: Any, following: In) -> Any:
    """This pass is all arithmetic, so it hides the reading of the next row, for its maximum."""
    prefetch(following, at + PREFETCH_DISTANCE)
    prefetch(out, at + PREFETCH_DISTANCE)
    sums, peaks = state
    exps = mask_tail(shifted_exp(x, out, at, count, peak), count)
    return sums + exps, _running_max(0, count, peaks, advance(following, at))


@Tasks
def forward(task: int, tasks: int, length: int, x: In, out: Out) -> None:
    first, last = split_range(x.size // length, task, tasks)
    peaks = _running_max(0, length, zeros(x) - math.inf, advance(x, first * length))
    for k in range(first, last):
        row, target = advance(x, k * length), advance(out, k * length)
        following = advance(x, min(k + 1, last - 1) * length)
        peak, peaks, weight = rounded(horizontal_max(peaks), x), zeros(x) - math.inf, 0.0
        for start in range(0, length, BLOCK):
            stop = min(start + BLOCK, length)
            sums, peaks = _add_exps(start, stop, (zeros(x), peaks), row, target, peak, following)
            weight += horizontal_sum(sums)
        write_probabilities(0, length, None, row, target, peak, rounded(1 / weight, x))


@over_vectors
def _add_products(at: int, count: int, sums: Any, out: In, out_grad: In) -> Any:
    prefetch(out, at + PREFETCH_DISTANCE)
    prefetch(out_grad, at + PREFETCH_DISTANCE)
    return sums + load(out, at, count) * load(out_grad, at, count)


@Tasks
def backward(
    task: int, tasks: int, length: int, streams: bool, out: In, out_grad: In, x_grad: Out
) -> None:
    first, last = split_range(out.size // length, task, tasks)
    for k in range(first, last):
        row, dy, mean = advance(out, k * length), advance(out_grad, k * length), 0.0
        for start in range(0, length, BLOCK):
            mean += horizontal_sum(
                _add_products(start, min(start + BLOCK, length), zeros(out), row, dy)
            )
        target = advance(x_grad, k * length)
        write_gradient(0, length, None, row, dy, target, rounded(mean, out), streams)
