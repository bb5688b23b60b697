"""group_norm with channels last, where the lanes of a vector run across channels.

A unit of work is one sample. It is read as rows of `width` elements: the channels, repeated
until they fill whole vectors. Each group's scalars are spread over such a row, and
sums are kept per column, then folded into groups.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..jit import In, Out, Sums, WideIn, WideOut, helper, inlined
from ..loops import accumulate, over_vectors, share
from ..normalise import gradient_line, sample_shift, settle, write_gradient, write_normalised
from ..pool import Tasks
from ..simd import LANES, load, prefetch, read, skip, write, zeros
from .schedule import assignment, gather

_TILE_ROWS = 16
"""Rows summed in registers before the sums move to float64."""


@inlined
def _repeat(row: Any, channels: int) -> None:
    """Copy the first `channels` values along the row."""
    for at in range(channels, row.size):
        write(row, at, read(row, at - channels))


@inlined
def _fold(columns: Sums, channels: int) -> None:
    """Add the repeats of each channel into its first column."""
    for at in range(columns.size - 1, channels - 1, -1):
        write(columns, at - channels, read(columns, at - channels) + read(columns, at))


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
        _add_shifted(0, width, None, skip(x, start), rows, shifts, sums)
        start += rows * width
    for columns in sums:
        _fold(columns, channels)


@helper
def _write(
    x: In, y: Out, start: int, stop: int, means: WideOut, gains: WideOut, intercepts: WideOut
) -> None:
    while start < stop:
        width = min(means.size, stop - start)
        write_normalised(0, width, None, skip(x, start), skip(y, start), means, gains, intercepts)
        start += width


@inlined
def _rows_of_part(length: int, width: int, part: int, parts: int) -> tuple[int, int]:
    first, last = share(-(-length // width), part, parts)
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
    x: In,
    scale: WideIn,
    bias: WideIn,
    y: Out,
    means: WideOut,
    variances: WideOut,
    partials: Sums,
) -> None:
    samples, channels = means.size // groups, scale.size
    length, size = x.size // samples, channels // groups
    positions = length // channels
    shifts, gains = np.empty(width, scale.dtype), np.empty(width, scale.dtype)
    intercepts, linears, squares = np.empty(width, scale.dtype), np.empty(width), np.empty(width)
    first, last, part = assignment(task, tasks, samples, parts)
    start, stop = _rows_of_part(length, width, part, parts)
    for unit in range(first, last):
        sample = skip(x, unit * length)
        for group in range(groups):
            shift = sample_shift(skip(sample, group * size), positions, channels, size)
            for at in range(group * size, (group + 1) * size):
                write(shifts, at, shift)
        if sums:
            _repeat(shifts, channels)
            _shifted_sums(sample, start, stop, channels, shifts, (linears, squares))
        for group in range(groups):
            if sums:
                linear = square = 0.0
                for at in range(group * size, (group + 1) * size):
                    linear, square = linear + read(linears, at), square + read(squares, at)
                if not writes:
                    slot = 2 * (task * groups + group)
                    partials[slot], partials[slot + 1] = linear, square
                    continue
            else:
                linear = gather(partials, unit, parts, 2 * groups, 2 * group)
                square = gather(partials, unit, parts, 2 * groups, 2 * group + 1)
            members, shift = skip(sample, group * size), shifts[group * size]
            mean, rstd, offset, variance = settle(
                members, positions, channels, size, shift, linear, square, epsilon
            )
            if part == 0:
                means[unit * groups + group], variances[unit * groups + group] = mean, variance
            for at in range(group * size, (group + 1) * size):
                write(shifts, at, mean)
                write(gains, at, rstd * read(scale, at))
                write(intercepts, at, offset * read(scale, at) + read(bias, at))
        if writes and y.size:
            for row in (shifts, gains, intercepts):
                _repeat(row, channels)
            _write(sample, skip(y, unit * length), start, stop, shifts, gains, intercepts)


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
        _add_terms(0, width, None, skip(x, start), skip(y_grad, start), rows, saved, sums)
        start += rows * width
    for columns in sums:
        _fold(columns, channels)


@helper
def _write_gradient(
    x: In, y_grad: In, x_grad: Out, start: int, stop: int, saved: Any, scales: WideOut, line: Any
) -> None:
    while start < stop:
        width = min(scales.size, stop - start)
        run, dy, out = skip(x, start), skip(y_grad, start), skip(x_grad, start)
        write_gradient(0, width, None, run, dy, out, saved[0], saved[1], scales, line)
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
    """`affine_grads` is zeroed [tasks, 2, channels], for the caller to add up."""
    samples, channels = means.size // groups, scale.size
    length, size = x.size // samples, channels // groups
    rows, columns = np.empty((5, width), scale.dtype), np.empty((3, width))
    saved, lines, scales = (rows[0], rows[1]), (rows[2], rows[3]), rows[4]
    es, dys, dyes = columns[0], columns[1], columns[2]
    for at in range(width):
        scales[at] = scale[at % channels]
    first, last, part = assignment(task, tasks, samples, parts)
    start, stop = _rows_of_part(length, width, part, parts)
    own = skip(affine_grads, 2 * channels * task)
    for unit in range(first, last):
        sample, dy = skip(x, unit * length), skip(y_grad, unit * length)
        for group in range(groups):
            rstd = 1 / math.sqrt(variances[unit * groups + group] + epsilon)
            for at in range(group * size, (group + 1) * size):
                write(saved[0], at, means[unit * groups + group])
                write(saved[1], at, rstd)
        for row in saved:
            _repeat(row, channels)
        if sums:
            _gradient_sums(sample, dy, start, stop, channels, saved, (es, dys, dyes))
        if parts > 1:
            for kind in range(3):
                for at in range(channels):
                    slot = kind * channels + at
                    if sums:
                        partials[3 * channels * task + slot] = columns[kind, at]
                    else:
                        columns[kind, at] = gather(partials, unit, parts, 3 * channels, slot)
        if not writes:
            continue
        for group in range(groups):
            e = g = ge = 0.0
            for at in range(group * size, (group + 1) * size):
                e += read(es, at)
                g += read(dys, at) * read(scale, at)
                ge += read(dyes, at) * read(scale, at)
            offset, line = gradient_line(x, length // groups, e, g, ge)
            for at in range(group * size, (group + 1) * size):
                write(lines[0], at, line[0])
                write(lines[1], at, line[1])
                if part == 0:
                    write(own, at, read(own, at) + read(dyes, at) + offset * read(dys, at))
                    write(own, channels + at, read(own, channels + at) + read(dys, at))
        if x_grad.size:
            for row in lines:
                _repeat(row, channels)
            _write_gradient(
                sample, dy, skip(x_grad, unit * length), start, stop, saved, scales, lines
            )
