"""group_norm where each group is one contiguous run: channels first, or no spatial axes.

A unit of work is one group of one sample. With `parts` = 1, a task sums and then writes whole
units while they are in cache. Otherwise each unit is cut into parts: the first half of the tasks
sum one part each, and the second half write one.

scale and bias hold one value per `span` elements. A span of 1 means that they vary per lane.
"""

from __future__ import annotations

import math
from typing import Any

from ..jit import EntryPoint, In, Out, Progress, Sums, WideIn, WideOut, inlined
from ..normalise import (
    BLOCK,
    gradient_means,
    gradient_sums,
    normalise,
    sample_shift,
    settle,
    shifted_sums,
)
from ..simd import LANES, load, load_or, rounded, store, total, widen, zeros
from ..tasks import first_task, next_task, share
from .schedule import assignment, gather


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
    span: int,
    epsilon: float,
) -> None:
    length = x.size // means.size
    spans = length // span
    task = first_task(progress)
    while task < tasks:
        first, last, part, sums, writes = assignment(progress, task, tasks, means.size, parts)
        start, stop = share(length, part, parts)
        for unit in range(first, last):
            run = x[unit * length : (unit + 1) * length]
            shift = sample_shift(run, 1, 0, length)
            if sums:
                linear, square = shifted_sums(run[start:stop], shift, rounded(1, x))
                if not writes:
                    partials[2 * task], partials[2 * task + 1] = linear, square
                    continue
            else:
                linear, square = gather(partials, unit, parts, 2, 0), gather(partials, unit, parts, 2, 1)
            mean, rstd, offset, variance = settle(run, 1, 0, length, shift, linear, square, epsilon)
            if part == 0:
                means[unit], variances[unit] = mean, variance
            if y.size == 0:
                continue
            out, base = y[unit * length :], unit % groups * spans
            if span == 1:
                scales, biases = scale[base + start :], bias[base + start :]
                normalise(run[start:stop], out[start:stop], mean, rstd, offset, scales, biases)
                continue
            for k in range(start // span, -(-stop // span)):
                a, b = max(start, k * span), min(stop, (k + 1) * span)
                normalise(run[a:b], out[a:b], mean, rstd, offset, scale[base + k], bias[base + k])
        task = next_task(progress, task)


@inlined
def _write_vector(x: In, y_grad: In, x_grad: Out, at: int, scale: Any, group: Any) -> Any:
    """Store one vector of x_grad, and return its terms of scale_grad and bias_grad."""
    mean, rstd, offset, g_mean, gxn_mean = group
    dy = load(y_grad, at)
    xn = (load_or(x, at, mean) - mean) * rstd + offset
    if x_grad.size:
        store(x_grad, at, (dy * load(scale, at) - g_mean - xn * gxn_mean) * rstd)
    return dy * xn, dy


@inlined
def _write_span(x: In, y_grad: In, x_grad: Out, scale: Any, group: Any) -> tuple[float, float]:
    scale_grad = bias_grad = 0.0
    for start in range(0, x.size, BLOCK):
        scale_terms = bias_terms = zeros(x)
        for at in range(start, min(start + BLOCK, x.size), LANES):
            terms = _write_vector(x, y_grad, x_grad, at, scale, group)
            scale_terms += terms[0]
            bias_terms += terms[1]
        scale_grad += total(scale_terms)
        bias_grad += total(bias_terms)
    return scale_grad, bias_grad


@inlined
def _write_lanes(
    x: In, y_grad: In, x_grad: Out, scale: WideIn, group: Any, scale_grad: Sums, bias_grad: Sums
) -> None:
    for at in range(0, x.size, LANES):
        terms = _write_vector(x, y_grad, x_grad, at, scale, group)
        store(scale_grad, at, load(scale_grad, at) + widen(terms[0]))
        store(bias_grad, at, load(bias_grad, at) + widen(terms[1]))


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
    span: int,
    epsilon: float,
) -> None:
    """`affine_grads` is zeroed [writing tasks, 2, scale.size], for the caller to add up."""
    length = x.size // means.size
    spans = length // span
    task = first_task(progress)
    while task < tasks:
        first, last, part, sums, writes = assignment(progress, task, tasks, means.size, parts)
        start, stop = share(length, part, parts)
        first_span, last_span = start // span, -(-stop // span)
        own = affine_grads[2 * scale.size * (task if parts == 1 else first * parts + part) :]
        for unit in range(first, last):
            run, dy, base = x[unit * length :], y_grad[unit * length :], unit % groups * spans
            mean, rstd = means[unit], rounded(1 / math.sqrt(variances[unit] + epsilon), x)
            if not sums:
                e = gather(partials, unit, parts, 3, 0)
                g, ge = gather(partials, unit, parts, 3, 1), gather(partials, unit, parts, 3, 2)
            elif span == 1:
                scales = scale[base + start : base + stop]
                e, g, ge = gradient_sums(run[start:stop], dy[start:stop], mean, rstd, scales)
            else:
                e = g = ge = 0.0
                for k in range(first_span, last_span):
                    a, b = max(start, k * span), min(stop, (k + 1) * span)
                    more = gradient_sums(run[a:b], dy[a:b], mean, rstd, scale[base + k])
                    e, g, ge = e + more[0], g + more[1], ge + more[2]
            if not writes:
                partials[3 * task], partials[3 * task + 1], partials[3 * task + 2] = e, g, ge
                continue
            group = (mean, rstd, *gradient_means(x, length, e, g, ge))
            out, scale_grad, bias_grad = x_grad[unit * length :], own[base:], own[scale.size + base :]
            if span == 1:
                a, b = start, stop
                scales = scale[base + a : base + b]
                _write_lanes(run[a:b], dy[a:b], out[a:b], scales, group, scale_grad[a:b], bias_grad[a:b])
                continue
            for k in range(first_span, last_span):
                a, b = max(start, k * span), min(stop, (k + 1) * span)
                terms = _write_span(run[a:b], dy[a:b], out[a:b], scale[base + k], group)
                scale_grad[k] += terms[0]
                bias_grad[k] += terms[1]
        task = next_task(progress, task)
