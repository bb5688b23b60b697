"""One filter for each channel: a lane is a channel, and four pixels of a line share each tap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.registry import Array

from ....constants import derived
from ....threads import task_count
from ...linalg.gemm.epilogue import (
    ACTIVATION_CODES,
    activate,
    advance_if_present,
    clamp_bounds,
    store_with_epilogue,
)
from ...linalg.gemm.microkernel import Epilogue
from ...linalg.gemm.packing import packed_size, whole_vectors
from ...runtime.jit import In, Out, helper, inlined
from ...runtime.memory import FLOAT32, aligned
from ...runtime.pointers import Table, divide
from ...runtime.thread_pool import Tasks
from ...vector.loops import over_vectors, split_range
from ...vector.simd import LANES, Vector, advance, load, prefetch, zeros
from .problem import ConvProblem

_MOST_TAPS = 1024
"""All taps go into one float32 sum, so this limit bounds the rounding error."""


@inlined
def _pixel(line: In, column: int, width: int, channels: int, count: int) -> Vector:
    is_inside = np.uint64(column) < np.uint64(width)
    return load(line, column * channels, count) if is_inside else zeros(line)


@over_vectors
def _convolve(
    at: int, count: int, _: None, x: In, weights: In, sizes: Any, pixels: int, epilogue: Epilogue
) -> None:
    """Up to four `pixels`. Taps that are a stride apart read the same columns, moved up by one."""
    lines, line_step, left, width, channels, kernel, stride, dilation, pitch = sizes
    period = min(stride, kernel) if dilation == 1 else kernel
    s0 = s1 = s2 = s3 = zeros(x)
    # The hardware prefetcher misses this pattern, so prefetch the next pixels in memory order.
    ahead = 4 * (at + max(2 * channels, 128))
    for k in range(0, 4 * LANES, LANES):
        prefetch(epilogue[4], ahead + k)
    for i in range(max(lines - stride, 0), lines):
        for k in range(0, 4 * stride * LANES, LANES):
            prefetch(x, i * line_step + left * channels + stride * ahead + k)
    for i in range(lines):
        line = advance(x, i * line_step + at)
        for phase in range(period):
            column, tap = left + phase * dilation, phase
            x1 = _pixel(line, column, width, channels, count)
            x2 = _pixel(line, column + stride, width, channels, count)
            x3 = _pixel(line, column + 2 * stride, width, channels, count)
            column += 3 * stride
            while tap < kernel:
                x0, x1, x2, x3 = x1, x2, x3, _pixel(line, column, width, channels, count)
                weight = load(weights, (i * kernel + tap) * pitch + at, LANES)
                s0, s1 = s0 + x0 * weight, s1 + x1 * weight
                s2, s3 = s2 + x2 * weight, s3 + x3 * weight
                column, tap = column + stride, tap + period
    for pixel in range(pixels):
        store_with_epilogue(pixel * channels, at, count, s0, epilogue)
        s0, s1, s2 = s1, s2, s3


@helper
def _count_padding(weights: In, used: tuple[int, int], channels: int, line: Out) -> None:
    """The taps outside `used` met zeros, of which a weight that is not finite makes NaN."""
    pitch = whole_vectors(channels)
    for tap in range(weights.size // pitch):
        for channel in range(0 if used[0] <= tap < used[1] else channels):
            if not np.isfinite(weights[tap * pitch + channel]):
                for at in range(channel, line.size, channels):
                    line[at] = np.nan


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
    """`h` and `w` are [size, kernel, stride, dilation, before, output size]."""
    height, width, kernel, stride, dilation, out_width = h[0], w[0], w[1], w[2], w[3], w[5]
    pitch, length, (low, high) = (
        whole_vectors(channels),
        out_width * channels,
        clamp_bounds(activation),
    )
    is_finite = weights[weights.size - 1] == 0
    first, last = split_range(out.size // length, task, tasks)
    for index in range(first, last):
        image, line = divide(index, h[5])
        top = line * h[2] - h[4]
        start = max(-(top // h[3]), 0)  # lines in the padding are left out
        lines = min(-((top - height) // h[3]), h[1]) - start
        source = advance(x, (image * height + top + start * h[3]) * width * channels)
        taps, line_step = advance(weights, start * kernel * pitch), h[3] * width * channels
        for out_column in range(0, out_width, 4):
            at, left = index * length + out_column * channels, out_column * stride - w[4]
            epilogue, pixels = (
                (bias, advance_if_present(residual, at), low, high, advance(out, at)),
                min(out_width - out_column, 4),
            )
            sizes = lines, line_step, left, width, channels, kernel, stride, dilation, pitch
            _convolve(0, channels, None, source, taps, sizes, pixels, epilogue)
        activate(activation, advance(out, index * length), 1, length, 0)
        if not is_finite:
            used = start * kernel, (start + lines) * kernel
            _count_padding(weights, used, channels, out[index * length : (index + 1) * length])


@Tasks.for_dtypes("float32")
def _pack(task: int, tasks: int, channels: int, filter: In, weights: Out) -> None:
    """A row of whole vectors for each tap. The last element is 0 only if all taps are finite."""
    taps, pitch, is_finite = filter.size // channels, whole_vectors(channels), True
    for tap in range(taps):
        for channel in range(pitch):
            weight = filter[channel * taps + tap] if channel < channels else np.float32(0)
            weights[tap * pitch + channel] = weight
            is_finite &= np.isfinite(weight)
    weights[taps * pitch] = not is_finite


def _pack_filter(filter: Array) -> Array:
    weights = aligned((packed_size(filter[0].size, len(filter)) + 1,), FLOAT32)
    _pack.bind(FLOAT32, 1, len(filter))(filter, weights)
    return weights


def is_applicable(problem: ConvProblem) -> bool:
    return 1 < problem.channels == problem.filters == problem.groups and problem.taps <= _MOST_TAPS


def stage(problem: ConvProblem, activation: str) -> Callable[..., None]:
    batch, channels, _, _, h, w = problem
    size = batch * h.out_size * w.out_size * max(channels, LANES)
    tasks = min(task_count(size * (16 + problem.taps)), batch * h.out_size)
    windows = [np.array((*each[:-1], each.out_size), np.int64) for each in (h, w)]
    convolve = _depthwise.bind(FLOAT32, tasks, channels, ACTIVATION_CODES[activation], *windows)

    def launch(x: Array, filter: Array, bias: Array, residual: Array, out: Array) -> None:
        convolve(x, derived(filter, "by taps", _pack_filter), bias, residual, out)

    return launch
