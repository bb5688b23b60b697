"""group_norm where each group is one contiguous run: channels first, or no spatial axes.

A unit of work is one group of one sample. scale and bias hold one value per `span` elements,
and a span of 1 means that they vary from lane to lane.
"""

from __future__ import annotations

import math
from typing import Any

from ...runtime.jit import In, Out, Sums, WideIn, WideOut, inlined
from ...runtime.thread_pool import Tasks
from ...vector.loops import (
    BLOCK,
    BLOCK_ROWS,
    PREFETCH_DISTANCE,
    add_to,
    flush,
    over_vectors,
    split_range,
)
from ...vector.simd import (
    advance,
    horizontal_sum,
    load,
    mask_tail,
    prefetch,
    read,
    rounded,
    widen,
    zeros,
)
from ...vector.streaming import store_output
from ..normalize import (
    Mode,
    finish_moments,
    projection_of,
    sample_shift,
    shifted_sums,
    write_gradient,
    write_normalized,
)
from .schedule import sum_partials, task_range


@inlined
def _write(
    x: In, y: Out, start: int, stop: int, span: int, group: Any, affine: Any, mode: Mode
) -> None:
    scale, bias = affine
    if span == 1:
        write_normalized(start, stop, None, x, y, group, scale, bias, mode)
        return
    k = start // span if start else 0
    while start < stop:
        end = min((k + 1) * span, stop)
        write_normalized(start, end, None, x, y, group, read(scale, k), read(bias, k), mode)
        start, k = end, k + 1


@Tasks
def forward(
    task: int,
    tasks: int,
    parts: int,
    sums: bool,
    writes: bool,
    groups: int,
    span: int,
    epsilon: float,
    units: int,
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
    length = x.size // units
    spans = length // span
    first, last, part = task_range(task, tasks, units, parts)
    start, stop = split_range(length, part, parts)
    base = (first % groups - 1) * spans
    for unit in range(first, last):
        base = base + spans if base + spans < scale.size else 0  # the group's place in scale
        run = advance(x, unit * length)
        shift = sample_shift(run, 1, 0, length)
        if sums:
            linear, square = shifted_sums(run, start, stop, shift, rounded(1, x))
            if not writes:
                partials[2 * task], partials[2 * task + 1] = linear, square
                continue
        else:
            linear = sum_partials(partials, unit, parts, 2, 0)
            square = sum_partials(partials, unit, parts, 2, 1)
        mean, gain, offset, variance = finish_moments(
            run, 1, 0, length, shift, linear, square, epsilon
        )
        if part == 0 and means.size:
            means[unit], variances[unit] = mean, variance
        if y.size:
            out, group = advance(y, unit * length), (mean * rounded(0.5, x), gain, offset)
            affine = advance(scale, base), advance(bias, base)
            _write(run, out, start, stop, span, group, affine, (silu, streams))


@over_vectors
def _add_terms(
    at: int, count: int, sums: Any, x: In, y_grad: In, mean: Any, rstd: Any, scale: Any
) -> Any:
    prefetch(x, at + PREFETCH_DISTANCE)
    prefetch(y_grad, at + PREFETCH_DISTANCE)
    e = mask_tail((load(x, at, count) - mean) * rstd, count)
    g = load(y_grad, at, count) * load(scale, at, count)
    return sums[0] + e, sums[1] + g, sums[2] + g * e


@inlined
def sum_lanes(x: In, y_grad: In, start: int, stop: int, mean: Any, rstd: Any, scale: WideIn) -> Any:
    """Σe, Σg and Σge."""
    e = g = ge = 0.0
    while start < stop:
        none = (zeros(x), zeros(x), zeros(x))
        sums = _add_terms(start, min(start + BLOCK, stop), none, x, y_grad, mean, rstd, scale)
        e, g, ge = (
            e + horizontal_sum(sums[0]),
            g + horizontal_sum(sums[1]),
            ge + horizontal_sum(sums[2]),
        )
        start += BLOCK
    return e, g, ge


@inlined
def _sum_spans(
    x: In,
    y_grad: In,
    start: int,
    stop: int,
    span: int,
    mean: Any,
    rstd: Any,
    scale: WideIn,
    per_span: Sums,
) -> Any:
    """Σe, Σg and Σge. Leaves Σdy·e and Σdy of each span, in pairs."""
    es, g, ge = widen(zeros(x)), 0.0, 0.0
    k = start // span if start else 0
    while start < stop:
        end = min((k + 1) * span, stop)
        dy = dye = 0.0
        while start < end:
            none, reach = (zeros(x), zeros(x), zeros(x)), min(start + BLOCK, end)
            sums = _add_terms(start, reach, none, x, y_grad, mean, rstd, rounded(1, x))
            es, dy, dye = (
                es + widen(sums[0]),
                dy + horizontal_sum(sums[1]),
                dye + horizontal_sum(sums[2]),
            )
            start = reach
        per_span[2 * k], per_span[2 * k + 1] = dye, dy
        g, ge, k = g + dy * read(scale, k), ge + dye * read(scale, k), k + 1
    return horizontal_sum(es), g, ge


@over_vectors
def finish_lanes(
    at: int,
    count: int,
    _: None,
    x: In,
    y_grad: In,
    x_grad: Out,
    scale: WideIn,
    group: Any,
    sums: Any,
    streams: bool,
) -> None:
    """Write x_grad as `write_gradient` does, and add to the sums for scale_grad and bias_grad."""
    mean, rstd, offset, (constant, slope) = group
    e, dy = (load(x, at, count) - mean) * rstd, load(y_grad, at, count)
    add_to(sums[0], at, count, dy * (e + offset))
    add_to(sums[1], at, count, dy)
    if x_grad.size:
        g = dy * load(scale, at, count)
        store_output(x_grad, at, count, (g - (constant + slope * e)) * rstd, streams)


@Tasks
def backward(
    task: int,
    tasks: int,
    parts: int,
    sums: bool,
    writes: bool,
    groups: int,
    span: int,
    epsilon: float,
    streams: bool,
    x: In,
    y_grad: In,
    scale: WideIn,
    means: WideIn,
    variances: WideIn,
    x_grad: Out,
    affine_grads: Sums,
    recent: WideOut,
    partials: Sums,
) -> None:
    """`affine_grads` is [tasks, 2, scale.size], for the caller to add up.

    With a span of 1 so is `recent`, which holds the terms of the last few samples.
    """
    length = x.size // means.size
    spans = length // span
    width = partials.size // tasks
    first, last, part = task_range(task, tasks, means.size, parts)
    start, stop = split_range(length, part, parts)
    own, saved = advance(affine_grads, 2 * scale.size * task), advance(partials, width * task)
    fresh, due = advance(recent, 2 * scale.size * task), first + BLOCK_ROWS * groups
    own[: 2 * scale.size] = 0
    fresh[: 2 * scale.size if span == 1 else 0] = 0
    base = (first % groups - 1) * spans
    for unit in range(first, last):
        base = base + spans if base + spans < scale.size else 0  # the group's place in scale
        run, dy = advance(x, unit * length), advance(y_grad, unit * length)
        mean, rstd = means[unit], rounded(1 / math.sqrt(variances[unit] + epsilon), x)
        scales, per_span = advance(scale, base), advance(saved, 3)
        if not sums:
            e = sum_partials(partials, unit, parts, width, 0)
            g, ge = (
                sum_partials(partials, unit, parts, width, 1),
                sum_partials(partials, unit, parts, width, 2),
            )
        elif span == 1:
            e, g, ge = sum_lanes(run, dy, start, stop, mean, rstd, scales)
        else:
            e, g, ge = _sum_spans(run, dy, start, stop, span, mean, rstd, scales, per_span)
        if not writes:
            saved[0], saved[1], saved[2] = e, g, ge
            continue
        offset, projection = projection_of(x, length, e, g, ge)
        out = advance(x_grad, unit * length) if x_grad.size else x_grad
        if span == 1:
            group = mean, rstd, rounded(offset, x), projection
            affine = advance(fresh, base), advance(fresh, scale.size + base)
            finish_lanes(start, stop, None, run, dy, out, scales, group, affine, streams)
            if unit == last - 1 or unit == due:
                flush(0, 2 * scale.size, None, fresh, own)
                due += BLOCK_ROWS * groups
            continue
        scale_grad, bias_grad = advance(own, base), advance(own, scale.size + base)
        at, k = start, start // span if start else 0
        while at < stop:
            end = min((k + 1) * span, stop)
            scale_grad[k] += per_span[2 * k] + offset * per_span[2 * k + 1]
            bias_grad[k] += per_span[2 * k + 1]
            if x_grad.size:
                factor = read(scales, k)
                write_gradient(at, end, None, run, dy, out, mean, rstd, factor, projection, streams)
            at, k = end, k + 1
