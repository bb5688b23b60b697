"""group_norm with channels last, where the lanes of a vector run across channels.

A unit of work is one sample, scheduled as in `runs`. It is read as rows of `scale.size` elements:
the channels, repeated by the caller until they fill whole vectors. Each group's scalars are
spread over such a row, and sums are kept per column, then folded into groups.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..jit import EntryPoint, In, Out, Progress, Sums, WideIn, WideOut, helper, inlined
from ..normalise import gradient_means, normalise, sample_shift, settle
from ..simd import LANES, Vector, load, load_or, rounded, store, widen, zeros
from ..tasks import first_task, next_task, share
from .schedule import assignment, gather

_TILE_ROWS = 8
"""Rows summed in registers at a time. More would outrun the prefetcher, which follows rows."""


@helper
def _spread(row: WideOut, group: int, size: int, channels: int, value: Any) -> None:
    for start in range(group * size, row.size, channels):
        for at in range(start, start + size):
            row[at] = value


@helper
def _fold(columns: Sums, group: int, size: int, channels: int) -> float:
    result = 0.0
    for start in range(group * size, columns.size, channels):
        for at in range(start, start + size):
            result += columns[at]
    return result


@inlined
def _accumulate(columns: Sums, at: int, terms: Vector) -> None:
    store(columns, at, load(columns, at) + widen(terms))


@helper
def _shifted_sums(x: In, shifts: WideOut, linear: Sums, square: Sums) -> None:
    width = shifts.size
    linear[:] = square[:] = 0
    for tile in range(0, x.size, _TILE_ROWS * width):
        stop = min(tile + _TILE_ROWS * width, x.size)
        for column in range(0, width, LANES):
            shift = load(shifts, column)
            linears = squares = zeros(x)
            at = tile + column
            while at < stop:
                d = load_or(x, at, shift) - shift
                linears += d
                squares += d * d
                at += width
            _accumulate(linear, column, linears)
            _accumulate(square, column, squares)


@EntryPoint
def forward(
    progress: Progress,
    tasks: int,
    x: In,
    scale: WideIn,
    bias: WideIn,
    y: Out,
    means: WideOut,
    variances: WideOut,
    partials: Sums,
    parts: int,
    groups: int,
    channels: int,
    epsilon: float,
) -> None:
    samples, width, size = means.size // groups, scale.size, channels // groups
    length = x.size // samples
    positions = length // channels
    rows = np.empty((3, width), scale.dtype)
    shifts, rstds, offsets = rows[0], rows[1], rows[2]
    columns = np.empty((2, width))
    linears, squares = columns[0], columns[1]
    task = first_task(progress)
    while task < tasks:
        first, last, part, sums, writes = assignment(progress, task, tasks, samples, parts)
        first_row, last_row = share(-(-length // width), part, parts)
        start, stop = first_row * width, min(last_row * width, length)
        for unit in range(first, last):
            sample = x[unit * length : (unit + 1) * length]
            for group in range(groups):
                shift = sample_shift(sample[group * size :], positions, channels, size)
                _spread(shifts, group, size, channels, shift)
            if sums:
                _shifted_sums(sample[start:stop], shifts, linears, squares)
            for group in range(groups):
                if sums:
                    linear = _fold(linears, group, size, channels)
                    square = _fold(squares, group, size, channels)
                    if not writes:
                        at = 2 * (task * groups + group)
                        partials[at], partials[at + 1] = linear, square
                        continue
                else:
                    linear = gather(partials, unit, parts, 2 * groups, 2 * group)
                    square = gather(partials, unit, parts, 2 * groups, 2 * group + 1)
                members, shift = sample[group * size :], shifts[group * size]
                mean, rstd, offset, variance = settle(
                    members, positions, channels, size, shift, linear, square, epsilon
                )
                if part == 0:
                    means[unit * groups + group], variances[unit * groups + group] = mean, variance
                _spread(shifts, group, size, channels, mean)
                _spread(rstds, group, size, channels, rstd)
                _spread(offsets, group, size, channels, offset)
            if writes and y.size:
                out = y[unit * length + start : unit * length + stop]
                _write(sample[start:stop], out, shifts, rstds, offsets, scale, bias)
        task = next_task(progress, task)


@helper
def _write(
    x: In, y: Out, means: WideOut, rstds: WideOut, offsets: WideOut, scale: WideIn, bias: WideIn
) -> None:
    for at in range(0, x.size, scale.size):
        stop = at + scale.size
        normalise(x[at:stop], y[at:stop], means, rstds, offsets, scale, bias)


@helper
def _gradient_sums(x: In, y_grad: In, rows: Any, columns: Any) -> None:
    """Σe, Σdy and Σdy·e for each column, with e = (x - mean) * rstd."""
    means, rstds, width = rows[0], rows[1], rows.shape[1]
    e_sums, dy_sums, dye_sums = columns[0], columns[1], columns[2]
    e_sums[:] = dy_sums[:] = dye_sums[:] = 0
    for tile in range(0, x.size, _TILE_ROWS * width):
        stop = min(tile + _TILE_ROWS * width, x.size)
        for column in range(0, width, LANES):
            mean, rstd = load(means, column), load(rstds, column)
            es = dys = dyes = zeros(x)
            at = tile + column
            while at < stop:
                e = (load_or(x, at, mean) - mean) * rstd
                dy = load(y_grad, at)
                es += e
                dys += dy
                dyes += dy * e
                at += width
            _accumulate(e_sums, column, es)
            _accumulate(dy_sums, column, dys)
            _accumulate(dye_sums, column, dyes)


@helper
def _write_gradient(x: In, y_grad: In, x_grad: Out, scale: WideIn, rows: Any) -> None:
    means, rstds, constants, slopes = rows[0], rows[1], rows[2], rows[3]
    for start in range(0, x.size, scale.size):
        stop = start + scale.size
        run, dy, out = x[start:stop], y_grad[start:stop], x_grad[start:stop]
        for at in range(0, run.size, LANES):
            rstd = load(rstds, at)
            e = (load(run, at) - load(means, at)) * rstd
            g = load(dy, at) * load(scale, at)
            store(out, at, (g - load(constants, at) - e * load(slopes, at)) * rstd)


@EntryPoint
def backward(
    progress: Progress,
    tasks: int,
    x: In,
    y_grad: In,
    scale: WideIn,
    means: WideIn,
    variances: WideIn,
    x_grad: Out,
    affine_grads: Sums,
    partials: Sums,
    parts: int,
    groups: int,
    channels: int,
    epsilon: float,
) -> None:
    """`affine_grads` is zeroed [writing tasks, 2, scale.size], for the caller to add up."""
    samples, width, size = means.size // groups, scale.size, channels // groups
    length = x.size // samples
    rows, columns = np.empty((4, width), scale.dtype), np.empty((3, width))
    all_columns = columns.ravel()
    task = first_task(progress)
    while task < tasks:
        first, last, part, sums, writes = assignment(progress, task, tasks, samples, parts)
        first_row, last_row = share(-(-length // width), part, parts)
        start, stop = first_row * width, min(last_row * width, length)
        own = affine_grads[2 * width * (task if parts == 1 else first * parts + part) :]
        for unit in range(first, last):
            a, b = unit * length + start, unit * length + stop
            for group in range(groups):
                rstd = rounded(1 / math.sqrt(variances[unit * groups + group] + epsilon), x)
                _spread(rows[0], group, size, channels, means[unit * groups + group])
                _spread(rows[1], group, size, channels, rstd)
            if sums:
                _gradient_sums(x[a:b], y_grad[a:b], rows, columns)
            if not writes:
                for at in range(3 * width):
                    partials[3 * width * task + at] = all_columns[at]
                continue
            if not sums:
                for at in range(3 * width):
                    all_columns[at] = gather(partials, unit, parts, 3 * width, at)
            for group in range(groups):
                e = g = ge = 0.0
                for repeat in range(group * size, width, channels):
                    for at in range(repeat, repeat + size):
                        e += columns[0, at]
                        g += columns[1, at] * scale[at]
                        ge += columns[2, at] * scale[at]
                offset, g_mean, gxn_mean = gradient_means(x, length // groups, e, g, ge)
                _spread(rows[2], group, size, channels, g_mean + offset * gxn_mean)
                _spread(rows[3], group, size, channels, gxn_mean)
                if part == 0:
                    for repeat in range(group * size, width, channels):
                        for at in range(repeat, repeat + size):
                            own[at] += columns[2, at] + offset * columns[1, at]
                            own[width + at] += columns[1, at]
            if x_grad.size:
                _write_gradient(x[a:b], y_grad[a:b], x_grad[a:b], scale, rows)
        task = next_task(progress, task)
