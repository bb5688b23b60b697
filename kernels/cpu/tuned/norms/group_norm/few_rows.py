"""The gradient of a few rows that are each one group, with scale and bias as long as a row.

Sums for each task would outweigh such an input. So a first pass cuts the work by rows, and a
second by columns, where each task finishes its own part of scale_grad and bias_grad.
"""

from __future__ import annotations

import math

from ...runtime.jit import In, Out, WideIn, WideOut
from ...runtime.thread_pool import Tasks
from ...vector.loops import BLOCK, split_range
from ...vector.simd import advance, rounded
from ..normalize import projection_of
from .nchw import finish_lanes, sum_lanes

ROW_TERMS = 4
"""The numbers that the first pass leaves for each row."""


@Tasks
def backward(
    task: int,
    tasks: int,
    writes: bool,
    epsilon: float,
    x: In,
    y_grad: In,
    scale: WideIn,
    means: WideIn,
    variances: WideIn,
    x_grad: Out,
    scale_grad: WideOut,
    bias_grad: WideOut,
    row_terms: WideOut,
) -> None:
    length = scale.size
    first, last = split_range(length if writes else means.size, task, tasks)
    if not writes:
        for k in range(first, last):
            row, dy, own = (
                advance(x, k * length),
                advance(y_grad, k * length),
                advance(row_terms, ROW_TERMS * k),
            )
            own[0] = 1 / math.sqrt(variances[k] + epsilon)
            e, g, ge = sum_lanes(row, dy, 0, length, means[k], own[0], scale)
            offset, projection = projection_of(x, length, e, g, ge)
            own[1], own[2], own[3] = rounded(offset, x), projection[0], projection[1]
        return
    for start in range(first, last, BLOCK):
        stop = min(start + BLOCK, last)
        for at in range(start, stop):
            scale_grad[at] = bias_grad[at] = 0
        for k in range(means.size):
            row, dy, own = (
                advance(x, k * length),
                advance(y_grad, k * length),
                advance(row_terms, ROW_TERMS * k),
            )
            out = advance(x_grad, k * length) if x_grad.size else x_grad
            group = means[k], own[0], own[1], (own[2], own[3])
            sums = scale_grad, bias_grad
            finish_lanes(start, stop, None, row, dy, out, scale, group, sums, False)
