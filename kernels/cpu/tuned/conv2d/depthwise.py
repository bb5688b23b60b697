"""One filter for each channel: a lane is a channel, and taps in the padding are left out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.opdefs.epiloguekit import ACTIVATIONS
from placeops.registry import Array

from ...constants import derived
from ...threads import task_count
from ..gemm.epilogue import Bounds, activate, bounds_of, part, store_sum
from ..gemm.packing import FLOAT32
from ..jit import In, Out, inlined
from ..loops import share
from ..memory import aligned
from ..pool import Tasks
from ..primitives.pointers import Table, divide
from ..simd import LANES, load, prefetch, skip, zeros
from .problem import Problem

MOST_TAPS = 1024
"""They are summed in one chain."""


@inlined
def _convolve(
    at: int, vectors: int, count: int, taps: Table, x: In, weights: In, ending: Any
) -> None:
    """1, 2 or 4 `vectors` of channels. `taps` has an offset into x and one into the weights."""
    s0 = s1 = s2 = s3 = zeros(x)
    for k in range(0, taps.size, 2):
        a, b = skip(x, taps[np.uint64(k)] + at), skip(weights, taps[np.uint64(k + 1)] + at)
        s0 += load(a, 0, count) * load(b, 0, LANES)
        if vectors > 1:
            s1 += load(a, LANES, LANES) * load(b, LANES, LANES)
        if vectors > 2:
            s2 += load(a, 2 * LANES, LANES) * load(b, 2 * LANES, LANES)
            s3 += load(a, 3 * LANES, LANES) * load(b, 3 * LANES, LANES)
    store_sum(at, count, s0, *ending)
    if vectors > 1:
        store_sum(at + LANES, LANES, s1, *ending)
    if vectors > 2:
        store_sum(at + 2 * LANES, LANES, s2, *ending)
        store_sum(at + 3 * LANES, LANES, s3, *ending)


@inlined
def _pixel(
    channels: int, taps: Table, x: In, weights: In, ending: tuple[In, In, Bounds, Out]
) -> None:
    for at in range(0, channels & -4 * LANES, 4 * LANES):
        _convolve(at, 4, LANES, taps, x, weights, ending)
    if channels & 2 * LANES:
        _convolve(channels & -4 * LANES, 2, LANES, taps, x, weights, ending)
    if channels & LANES:
        _convolve(channels & -2 * LANES, 1, LANES, taps, x, weights, ending)
    if channels % LANES:
        _convolve(channels & -LANES, 1, channels & LANES - 1, taps, x, weights, ending)


@Tasks.for_dtypes("float32")
def _depthwise(
    task: int,
    tasks: int,
    channels: int,
    activation: int,
    h: Table,
    w: Table,
    x: In,
    weights: In,
    bias: In,
    residual: In,
    out: Out,
) -> None:
    """`h` and `w` are Windows, with their places in the last field."""
    height, width, pitch = h[0], w[0], weights.size // (h[1] * w[1])
    span, length, bounds = (w[1] - 1) * w[3] + 1, w[5] * channels, bounds_of(activation)
    taps = np.empty(2 * h[1] * w[1], np.int64)
    first, last = share(out.size // length, task, tasks)
    for index in range(first, last):
        image, line = divide(index, h[5])
        top, was_inside, used = line * h[2] - h[4], False, 0
        for place in range(w[5]):
            left = place * w[2] - w[4]
            is_inside = 0 <= left <= width - span
            if not (is_inside and was_inside):
                used = 0
                for i in range(h[1]):
                    for j in range(w[1]):
                        if 0 <= top + i * h[3] < height and 0 <= left + j * w[3] < width:
                            taps[used] = (i * h[3] * width + j * w[3]) * channels
                            taps[used + 1] = (i * w[1] + j) * pitch
                            used += 2
            was_inside, at = is_inside, index * length + place * channels
            window = skip(x, ((image * height + top) * width + left) * channels)
            for c in range(0, channels, LANES):
                prefetch(out, at + c + 2 * channels + 8 * LANES)
            ending = bias, part(residual, at), bounds, skip(out, at)
            _pixel(channels, taps[:used], window, weights, ending)
        activate(activation, skip(out, index * length), 1, length, 0)


def _by_taps(filter: Array) -> Array | None:
    """None if a tap is not finite, since its product with the padding would then count."""
    if not np.isfinite(filter).all():
        return None
    channels = len(filter)
    weights = aligned((filter[0].size, channels + -channels % LANES), FLOAT32)
    weights[:, :channels], weights[:, channels:] = filter.reshape(channels, -1).T, 0
    return weights


def stage(problem: Problem, activation: str) -> Callable[..., bool]:
    batch, channels, _, _, h, w = problem
    size = batch * h.places * w.places * max(channels, LANES)
    tasks = min(task_count(size * (8 + h.kernel * w.kernel)), batch * h.places)
    windows = (np.array(each._replace(after=each.places), np.int64) for each in (h, w))
    convolve = _depthwise.bind(FLOAT32, tasks, channels, ACTIVATIONS.index(activation), *windows)

    def attempt(x: Array, filter: Array, bias: Array, residual: Array, out: Array) -> bool:
        weights = derived(filter, "by taps", _by_taps)
        if weights is not None:
            convolve(x, weights, bias, residual, out)
        return weights is not None

    return attempt
