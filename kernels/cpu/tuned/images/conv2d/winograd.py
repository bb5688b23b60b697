"""Winograd's F(2x2, 3x3): Y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A, with 16 products for 36.

Summed over the channels, each of the 16 positions is a matrix product. Unlike with larger tiles,
an output is made only from its own window, and all constants are exact.

Its rounding error goes with the largest taps and pixels of a window, and not with their products.
Where many terms are of like size that comes to the same. So a filter or a tile in which a few
values outweigh all others, as in an impulse, is declined, and the direct kernel runs instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.kernels.common import ceil_div
from placeops.registry import Array

from ....constants import derived
from ....threads import task_count
from ...linalg.gemm.epilogue import (
    ACTIVATION_CODES,
    activate,
    advance_if_present,
    clamp_bounds,
    identity_epilogue,
    store_with_epilogue,
)
from ...linalg.gemm.microkernel import PANEL, ROWS, Epilogue, multiply_tile
from ...linalg.gemm.partition import partition
from ...runtime.jit import In, Out, helper, inlined
from ...runtime.memory import FLOAT32, aligned
from ...runtime.pointers import Table, divide
from ...runtime.thread_pool import Tasks
from ...vector.loops import split_range
from ...vector.scratch import scratch_row
from ...vector.simd import (
    LANES,
    Vector,
    advance,
    horizontal_max,
    horizontal_sum,
    load,
    maximum,
    minimum,
    prefetch,
    store,
    zeros,
)
from . import direct
from .problem import ConvProblem

_FEWEST_CHANNELS, _MOST_CHANNELS = 64, 1024
_FEWEST_TILES = 32
"""With fewer tiles, reading 16/9 as many weights costs more than the saved products."""
_BLOCK_TILES = 9 * ROWS
_LARGEST = 2.0**55
"""No transform or sum of products of such numbers overflows."""
_MIN_CENTER_TO_PEAK = 3
"""A guard on accuracy. The magnitudes of a tile's central 2x2 pixels, which are in all four
windows, must add up to this many times the tile's largest. Otherwise the direct kernel runs."""

Four = tuple[Vector, Vector, Vector, Vector]


@inlined
def _load_four(source: In, at: int, stride: int) -> Four:
    return (
        load(source, at, LANES),
        load(source, at + stride, LANES),
        load(source, at + 2 * stride, LANES),
        load(source, at + 3 * stride, LANES),
    )


@inlined
def _store_four(target: Out, at: int, stride: int, four: Four) -> None:
    store(target, at, LANES, four[0])
    store(target, at + stride, LANES, four[1])
    store(target, at + 2 * stride, LANES, four[2])
    store(target, at + 3 * stride, LANES, four[3])


@inlined
def _times_g(g0: Vector, g1: Vector, g2: Vector) -> Four:
    return g0, (g0 + g2 + g1) * 0.5, (g0 + g2 - g1) * 0.5, g2


@inlined
def _times_b(d0: Vector, d1: Vector, d2: Vector, d3: Vector) -> Four:
    return d0 - d2, d1 + d2, d2 - d1, d1 - d3


@inlined
def _times_a(m0: Vector, m1: Vector, m2: Vector, m3: Vector) -> tuple[Vector, Vector]:
    return m0 + m1 + m2, m1 - m2 - m3


@inlined
def _filter_line(g: In, at: int, stride: int) -> Four:
    return _times_g(
        load(g, at, LANES), load(g, at + stride, LANES), load(g, at + 2 * stride, LANES)
    )


@Tasks.for_dtypes("float32")
def _transform_filters(
    task: int, tasks: int, channels: int, filters: int, packed: In, out: Out, declined: Out
) -> None:
    """A panel's 9 matrices become 16.

    A filter is declined if one tap's magnitudes, over all channels, add up to less than its peak.
    """
    first, last = split_range(-(-filters // PANEL), task, tasks)
    for left in range(first * PANEL, last * PANEL, PANEL):
        width = min(filters - left, PANEL)
        g, u = advance(packed, 9 * channels * left), advance(out, 16 * channels * left)
        size = channels * width
        for at in range(0, size, LANES):
            a = _filter_line(g, at, size)
            b = _filter_line(g, at + 3 * size, size)
            c = _filter_line(g, at + 6 * size, size)
            for j in range(4):
                _store_four(u, at + j * size, 4 * size, _times_g(a[j], b[j], c[j]))
        for column in range(0, width, LANES):
            peak, least = zeros(g), zeros(g) + _LARGEST
            for tap in range(9):
                weight = zeros(g)
                for at in range(tap * size + column, (tap + 1) * size, width):
                    weight += abs(load(g, at, LANES))
                    peak = maximum(peak, abs(load(g, at, LANES)))
                least = minimum(weight, least) + 0 * weight  # NaN, if a tap is not finite
            if horizontal_sum(maximum(peak - least, 0)) != 0:
                declined[0] = 1


@inlined
def _peak_of(d: Four) -> Vector:
    return maximum(maximum(abs(d[0]), abs(d[1])), maximum(abs(d[2]), abs(d[3])))


@helper
def _transform_tile(d: In, pitch: int, channels: int, v: Out, stride: int) -> bool:
    """False if the tile is declined. Lines of d are `pitch` apart, and positions of v `stride`."""
    peak = middle = zeros(d)
    for c in range(0, channels, LANES):
        for line in range(4):
            prefetch(d, line * pitch + 4 * channels + c)
            prefetch(d, line * pitch + 5 * channels + c)
        d0, d1 = _load_four(d, c, channels), _load_four(d, c + pitch, channels)
        d2, d3 = _load_four(d, c + 2 * pitch, channels), _load_four(d, c + 3 * pitch, channels)
        peak = maximum(maximum(peak, _peak_of(d0)), _peak_of(d1))
        peak = maximum(maximum(peak, _peak_of(d2)), _peak_of(d3))
        middle += (abs(d1[1]) + abs(d1[2])) + (abs(d2[1]) + abs(d2[2]))
        t0, t1, t2, t3 = _times_b(*d0), _times_b(*d1), _times_b(*d2), _times_b(*d3)
        _store_four(v, c, 4 * stride, _times_b(t0[0], t1[0], t2[0], t3[0]))
        _store_four(v, c + stride, 4 * stride, _times_b(t0[1], t1[1], t2[1], t3[1]))
        _store_four(v, c + 2 * stride, 4 * stride, _times_b(t0[2], t1[2], t2[2], t3[2]))
        _store_four(v, c + 3 * stride, 4 * stride, _times_b(t0[3], t1[3], t2[3], t3[3]))
    return bool(
        _MIN_CENTER_TO_PEAK * horizontal_max(peak) <= horizontal_sum(middle)
        and horizontal_max(peak) < _LARGEST
    )


@inlined
def _transform_products(m: In, stride: int, width: int, pixels: Any, epilogue: Epilogue) -> None:
    """To the 2x2 outputs of a tile. `pixels` has their offsets, and -1 for one past the edge."""
    for c in range(0, width, LANES):
        t0 = _times_a(*_load_four(m, c, stride))
        t1 = _times_a(*_load_four(m, c + 4 * stride, stride))
        t2 = _times_a(*_load_four(m, c + 8 * stride, stride))
        t3 = _times_a(*_load_four(m, c + 12 * stride, stride))
        y = _times_a(t0[0], t1[0], t2[0], t3[0]) + _times_a(t0[1], t1[1], t2[1], t3[1])
        for k in range(4):
            if pixels[k] >= 0:
                store_with_epilogue(pixels[k], c, LANES, y[k], epilogue)


@helper
def _multiply_positions(
    count: int, channels: int, width: int, v: Any, u: In, m: Any, work: Any
) -> None:
    """The 16 products of `count` tiles with a panel. v and m come with their positions' strides."""
    (rows, one_run), step = work, min(-(-PANEL // -(-count // ROWS)), LANES)
    for position in range(16):
        panel = advance(u, position * width * channels)
        for row in range(0, count, ROWS):
            height = min(count - row, ROWS)
            for r in range(ROWS):
                rows[r] = position * v[1] + (row + min(r, height - 1)) * channels
            ahead = advance(panel, (width + row // ROWS * step) * channels)
            epilogue = identity_epilogue(u[:0], advance(m[0], position * m[1] + row * PANEL))
            multiply_tile(
                height, width, v[0], rows, one_run, channels, panel, ahead, step, epilogue, PANEL
            )


@inlined
def _corner(tile: int, lines: int, out_width: int) -> tuple[int, int, int]:
    """The image, line and column of a tile's first output."""
    rest, across = divide(tile, (out_width + 1) >> 1)
    image, down = divide(rest, (lines + 1) >> 1)
    return image, 2 * down, 2 * across


@helper
def _gather_tile(x: In, top: int, left: int, shape: Any, patch: Out) -> None:
    """Copies a tile that reaches into the padding. x starts where its corner would be."""
    height, width, channels = shape
    for i in range(4):
        for j in range(4):
            is_inside = 0 <= top + i < height and 0 <= left + j < width
            for c in range(0, channels, LANES):
                values = load(x, (i * width + j) * channels + c, LANES) if is_inside else zeros(x)
                store(patch, (4 * i + j) * channels + c, LANES, values)


@Tasks.for_dtypes("float32")
def _winograd(
    task: int,
    tasks: int,
    sizes: Table,
    x: In,
    u: In,
    bias: In,
    residual: In,
    out: Out,
    declined: Out,
) -> None:
    height, width, channels, filters = sizes[0], sizes[1], sizes[2], sizes[3]
    lines, out_width, above, before = sizes[4], sizes[5], sizes[6], sizes[7]
    tiles, row_parts, column_parts, activation = sizes[8], sizes[9], sizes[10], sizes[11]
    column_part, row_part = divide(task, row_parts)
    first, last = split_range(-(-tiles // ROWS), row_part, row_parts)
    start, stop = split_range(-(-filters // PANEL), column_part, column_parts)
    blocks = -(-(last - first) * ROWS // _BLOCK_TILES)
    most = -(-(last - first) // blocks) * ROWS
    # One vector more, so that the 16 positions do not share a set of the cache.
    v_stride, m_stride = most * channels + LANES, most * PANEL + LANES
    v = scratch_row(16 * (v_stride + m_stride + channels), np.float32)
    m, patch = advance(v, 16 * v_stride), advance(v, 16 * (v_stride + m_stride))
    work, bounds = (np.empty(ROWS, np.int64), np.zeros(1, np.int64)), clamp_bounds(activation)
    for block in range(blocks):
        low, high = split_range(last - first, block, blocks)
        low, high = (first + low) * ROWS, min((first + high) * ROWS, tiles)
        for tile in range(low, high):
            image, line, out_column = _corner(tile, lines, out_width)
            top, left = line - above, out_column - before
            d, pitch = (
                advance(x, ((image * height + top) * width + left) * channels),
                width * channels,
            )
            if not (0 <= top <= height - 4 and 0 <= left <= width - 4):
                _gather_tile(d, top, left, (height, width, channels), patch)
                d, pitch = patch, 4 * channels
            if not _transform_tile(
                d, pitch, channels, advance(v, (tile - low) * channels), v_stride
            ):
                declined[0] = 1
        if declined[0]:
            return
        for left in range(start * PANEL, stop * PANEL, PANEL):
            wide, panel = min(filters - left, PANEL), advance(u, 16 * left * channels)
            _multiply_positions(
                high - low, channels, wide, (v, v_stride), panel, (m, m_stride), work
            )
            for tile in range(low, high):
                image, line, out_column = _corner(tile, lines, out_width)
                at = ((image * lines + line) * out_width + out_column) * filters + left
                below = out_width * filters if line + 1 < lines else -1
                beside = filters if out_column + 1 < out_width else -1
                pixels = 0, below, beside, -1 if min(below, beside) < 0 else below + beside
                epilogue = (
                    advance_if_present(bias, left),
                    advance_if_present(residual, at),
                    *bounds,
                    advance(out, at),
                )
                _transform_products(
                    advance(m, (tile - low) * PANEL), m_stride, wide, pixels, epilogue
                )
                for pixel in (0, below):
                    if pixel >= 0:
                        target = advance(out, at + pixel)
                        activate(activation, target, 1 if beside < 0 else 2, wide, filters)


def _tiles(problem: ConvProblem) -> int:
    return problem.batch * ceil_div(problem.h.out_size, 2) * ceil_div(problem.w.out_size, 2)


def is_applicable(problem: ConvProblem) -> bool:
    _, channels, filters, groups, h, w = problem
    return (
        all((x.kernel, x.stride, x.dilation) == (3, 1, 1) and x.out_size > 1 for x in (h, w))
        and max(h.before, h.after, w.before, w.after, groups) == 1
        and channels % LANES == filters % LANES == 0
        and _FEWEST_CHANNELS <= channels <= _MOST_CHANNELS
        and _tiles(problem) >= _FEWEST_TILES
    )


def stage(problem: ConvProblem, activation: str) -> Callable[..., None]:
    _, channels, filters, _, h, w = problem
    tiles = _tiles(problem)
    _, *parts = partition(1, tiles, filters, 16 * channels)
    sizes = h.size, w.size, channels, filters, h.out_size, w.out_size, h.before, w.before, tiles
    table = np.array([*sizes, *parts, ACTIVATION_CODES[activation]], np.int64)
    convolve = _winograd.bind(FLOAT32, parts[0] * parts[1], table)

    def transformed(filter: Array) -> Array | None:
        u, declined = aligned((16 * channels * filters,), FLOAT32), np.zeros(1, FLOAT32)
        tasks = min(task_count(200 * channels * filters), ceil_div(filters, PANEL))
        transform = _transform_filters.bind(FLOAT32, tasks, channels, filters)
        transform(direct.pack_filter(problem, filter), u, declined)
        return None if declined[0] else u

    def launch(x: Array, filter: Array, bias: Array, residual: Array, out: Array) -> None:
        u, declined = derived(filter, "winograd", transformed), np.zeros(1, FLOAT32)
        if u is not None:
            convolve(x, u, bias, residual, out, declined)
        if u is None or declined[0]:
            direct.stage(problem, activation)(x, filter, bias, residual, out)

    return launch
