"""group_norm with channels last, where the lanes of a vector run across channels.

A unit of work is one sample. It is read as rows of `width` elements: the channels, repeated
until they fill whole vectors. Each group's scalars are spread over such a row, and
sums are kept per column, then folded into groups.
"""

from __future__ import annotations

import math
from typing import Any

from ...runtime.jit import In, Out, Sums, WideIn, WideOut, helper, inlined
from ...runtime.thread_pool import Tasks
from ...vector.folding import fold, repeat
from ...vector.loops import accumulate, copy, over_vectors, split_range
from ...vector.scratch import scratch_row
from ...vector.simd import (
    LANES,
    advance,
    horizontal_sum,
    load,
    mask_tail,
    prefetch,
    rounded,
    store,
    where,
    widen,
    zeros,
)
from ..normalize import (
    Mode,
    finish_moments,
    projection_of,
    sample_shift,
    write_gradient,
    write_normalized,
)
from .schedule import sum_partials, task_range

_TILE_ROWS = 16
"""Rows summed in registers before the sums move to float64."""


@inlined
def _spread(row: Any, group: int, size: int, value: Any) -> None:
    """Fill a group's channels in whole vectors. What spills over is for later groups to replace."""
    for at in range(group * size, (group + 1) * size, LANES):
        store(row, at, LANES, load(value, 0, LANES))


@over_vectors
def _add_columns(at: int, count: int, sums: Any, row: Sums, weights: Any) -> Any:
    """Scratch has room for a whole vector, which loads faster than part of one."""
    return sums + mask_tail(load(row, at, LANES) * widen(load(weights, at, LANES)), count)


@inlined
def _group_sum(row: Sums, group: int, size: int, weights: Any) -> Any:
    """The weighted sum of a group's channels."""
    return horizontal_sum(_add_columns(group * size, (group + 1) * size, zeros(row), row, weights))


@over_vectors
def _fold_offsets(
    at: int, count: int, _: None, offsets: WideOut, scale: WideIn, bias: WideIn
) -> None:
    """Turn the offsets into biases, which leaves `write_normalized` one row fewer to load."""
    scaled = load(offsets, at, count) * load(scale, at, count)
    # An infinite scale must meet only the normalized x, or infinities of two signs would give NaN.
    scaled = where(abs(scaled) < math.inf, scaled, zeros(scale))
    store(offsets, at, count, scaled + load(bias, at, count))


@inlined
def _tile(start: int, stop: int, width: int) -> tuple[int, int]:
    """The rows and columns of the next tile. A last, short row is a tile of its own."""
    if stop - start >= _TILE_ROWS * width:
        return _TILE_ROWS, width
    return ((stop - start) // width, width) if stop - start >= width else (1, stop - start)


@inlined
def _next_tile(rows: int, width: int, at: int, row: int) -> int:
    """Walks the next tile in memory order while this one is walked by columns."""
    return rows * (width + at) + row * LANES


@over_vectors
def _add_shifted(
    at: int, count: int, _: None, x: In, rows: int, shifts: WideOut, sums: Any
) -> None:
    shift = load(shifts, at, count)
    linear = square = zeros(x)
    for row in range(rows):
        prefetch(x, _next_tile(rows, shifts.size, at, row))
        d = load(x, row * shifts.size + at, count) - shift
        linear += d
        square += d * d
    accumulate(sums[0], at, count, linear)
    accumulate(sums[1], at, count, square)


@helper
def _shifted_sums(x: In, start: int, stop: int, channels: int, shifts: WideOut, sums: Any) -> None:
    for columns in sums:
        columns[:] = 0
    while start < stop:
        rows, width = _tile(start, stop, shifts.size)
        _add_shifted(0, width, None, advance(x, start), rows, shifts, sums)
        start += rows * width
    for columns in sums:
        fold(columns, channels)


@helper
def _write(x: In, y: Out, start: int, stop: int, rows: Any, scales: WideOut, mode: Mode) -> None:
    centres, gains, intercepts = rows
    group = centres, gains, rounded(-0.0, x)
    while start < stop:
        width = min(centres.size, stop - start)
        run, out = advance(x, start), advance(y, start)
        write_normalized(0, width, None, run, out, group, scales, intercepts, mode)
        start += width


@inlined
def _rows_of_part(length: int, width: int, part: int, parts: int) -> tuple[int, int]:
    first, last = split_range(-(-length // width), part, parts)
    return first * width, min(last * width, length)


@Tasks
def forward(
    task: int,
    tasks: int,
    parts: int,
    sums: bool,
    writes: bool,
    groups: int,
    width: int,
    epsilon: float,
    samples: int,
    silu: bool,
    streams: bool,
    x: In,
    scale: WideIn,
    bias: WideIn,
    y: Out,
    means: WideOut,
    variances: WideOut,
    partials: Sums,
) -> None:
    """y is empty if it is not wanted, and so are both statistics."""
    channels = scale.size
    length, size = x.size // samples, channels // groups
    positions = length // channels
    shifts, centres = scratch_row(width, scale.dtype), scratch_row(width, scale.dtype)
    gains, intercepts = scratch_row(width, scale.dtype), scratch_row(width, scale.dtype)
    scales = scratch_row(width, scale.dtype)
    copy(0, channels, None, scale, scales)
    repeat(scales, channels)
    linears, squares = scratch_row(width, partials.dtype), scratch_row(width, partials.dtype)
    first, last, part = task_range(task, tasks, samples, parts)
    start, stop = _rows_of_part(length, width, part, parts)
    for unit in range(first, last):
        sample = advance(x, unit * length)
        for group in range(groups):
            shift = sample_shift(advance(sample, group * size), positions, channels, size)
            _spread(shifts, group, size, shift)
        if sums:
            repeat(shifts, channels)
            _shifted_sums(sample, start, stop, channels, shifts, (linears, squares))
        for group in range(groups):
            if sums:
                linear = _group_sum(linears, group, size, 1.0)
                square = _group_sum(squares, group, size, 1.0)
                if not writes:
                    slot = 2 * (task * groups + group)
                    partials[slot], partials[slot + 1] = linear, square
                    continue
            else:
                linear = sum_partials(partials, unit, parts, 2 * groups, 2 * group)
                square = sum_partials(partials, unit, parts, 2 * groups, 2 * group + 1)
            members, shift = advance(sample, group * size), shifts[group * size]
            mean, gain, offset, variance = finish_moments(
                members, positions, channels, size, shift, linear, square, epsilon
            )
            if part == 0 and means.size:
                means[unit * groups + group], variances[unit * groups + group] = mean, variance
            _spread(centres, group, size, mean * rounded(0.5, x))
            _spread(gains, group, size, gain)
            _spread(intercepts, group, size, offset)
        if writes and y.size:
            _fold_offsets(0, channels, None, intercepts, scale, bias)
            rows = centres, gains, intercepts
            for row in rows:
                repeat(row, channels)
            _write(sample, advance(y, unit * length), start, stop, rows, scales, (silu, streams))


@over_vectors
def _add_terms(
    at: int, count: int, _: None, x: In, y_grad: In, rows: int, saved: Any, sums: Any
) -> None:
    mean, rstd, width = load(saved[0], at, count), load(saved[1], at, count), saved[0].size
    es = dys = dyes = zeros(x)
    for row in range(rows):
        prefetch(x, _next_tile(rows, width, at, row))
        prefetch(y_grad, _next_tile(rows, width, at, row))
        e = (load(x, row * width + at, count) - mean) * rstd
        dy = load(y_grad, row * width + at, count)
        es += e
        dys += dy
        dyes += dy * e
    accumulate(sums[0], at, count, es)
    accumulate(sums[1], at, count, dys)
    accumulate(sums[2], at, count, dyes)


@helper
def _gradient_sums(
    x: In, y_grad: In, start: int, stop: int, channels: int, saved: Any, sums: Any
) -> None:
    """Σe, Σdy and Σdy·e for each channel."""
    for columns in sums:
        columns[:] = 0
    while start < stop:
        rows, width = _tile(start, stop, saved[0].size)
        _add_terms(0, width, None, advance(x, start), advance(y_grad, start), rows, saved, sums)
        start += rows * width
    for columns in sums:
        fold(columns, channels)


@over_vectors
def _add_affine_grads(
    at: int,
    count: int,
    _: None,
    dys: Sums,
    dyes: Sums,
    offsets: Sums,
    scale_grad: Sums,
    bias_grad: Sums,
) -> None:
    dy = load(dys, at, count)
    accumulate(scale_grad, at, count, load(dyes, at, count) + load(offsets, at, count) * dy)
    accumulate(bias_grad, at, count, dy)


@helper
def _write_gradient(
    x: In,
    y_grad: In,
    x_grad: Out,
    start: int,
    stop: int,
    saved: Any,
    scales: WideOut,
    projection: Any,
    streams: bool,
) -> None:
    while start < stop:
        width = min(scales.size, stop - start)
        run, dy, out = advance(x, start), advance(y_grad, start), advance(x_grad, start)
        write_gradient(
            0, width, None, run, dy, out, saved[0], saved[1], scales, projection, streams
        )
        start += width


@Tasks
def backward(
    task: int,
    tasks: int,
    parts: int,
    sums: bool,
    writes: bool,
    groups: int,
    width: int,
    epsilon: float,
    streams: bool,
    x: In,
    y_grad: In,
    scale: WideIn,
    means: WideIn,
    variances: WideIn,
    x_grad: Out,
    affine_grads: Sums,
    _recent: WideOut,
    partials: Sums,
) -> None:
    """`affine_grads` is [tasks, 2, channels], for the caller to add up."""
    samples, channels = means.size // groups, scale.size
    length, size = x.size // samples, channels // groups
    saved = scratch_row(width, scale.dtype), scratch_row(width, scale.dtype)
    projections = scratch_row(width, scale.dtype), scratch_row(width, scale.dtype)
    scales = scratch_row(width, scale.dtype)
    copy(0, channels, None, scale, scales)
    repeat(scales, channels)
    offsets = scratch_row(channels, partials.dtype)
    es, dys = scratch_row(width, partials.dtype), scratch_row(width, partials.dtype)
    dyes = scratch_row(width, partials.dtype)
    columns = es, dys, dyes
    first, last, part = task_range(task, tasks, samples, parts)
    start, stop = _rows_of_part(length, width, part, parts)
    own = advance(affine_grads, 2 * channels * task)
    own[: 2 * channels] = 0
    for unit in range(first, last):
        sample, dy = advance(x, unit * length), advance(y_grad, unit * length)
        for group in range(groups):
            rstd = 1 / math.sqrt(variances[unit * groups + group] + epsilon)
            _spread(saved[0], group, size, means[unit * groups + group])
            _spread(saved[1], group, size, rounded(rstd, x))
        for row in saved:
            repeat(row, channels)
        if sums:
            _gradient_sums(sample, dy, start, stop, channels, saved, columns)
        if parts > 1:
            for kind in range(3):
                for at in range(channels):
                    slot = kind * channels + at
                    if sums:
                        partials[3 * channels * task + slot] = columns[kind][at]
                    else:
                        columns[kind][at] = sum_partials(partials, unit, parts, 3 * channels, slot)
        if not writes:
            continue
        for group in range(groups):
            e = _group_sum(es, group, size, 1.0)
            g, ge = _group_sum(dys, group, size, scales), _group_sum(dyes, group, size, scales)
            offset, projection = projection_of(x, length // groups, e, g, ge)
            _spread(projections[0], group, size, projection[0])
            _spread(projections[1], group, size, projection[1])
            _spread(offsets, group, size, offset)
        if part == 0:
            _add_affine_grads(0, channels, None, dys, dyes, offsets, own, advance(own, channels))
        if x_grad.size:
            for row in projections:
                repeat(row, channels)
            out = advance(x_grad, unit * length)
            _write_gradient(sample, dy, out, start, stop, saved, scales, projections, streams)
