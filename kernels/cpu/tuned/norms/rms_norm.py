"""rms_norm and its gradient: one pass to sum a row, and one to write it while it is in cache."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from placeops.kernels.common import all_zeros
from placeops.opdefs.common.rows import matrix_shape
from placeops.registry import Array, Context, Staged, StagedCall, TensorMeta, compute_dtype

from ...threads import affordable_tasks, task_count
from ..runtime.jit import In, Out, Sums, WideIn, WideOut, helper, inlined
from ..runtime.memory import allocator, with_first_output
from ..runtime.thread_pool import Tasks
from ..vector.loops import (
    BLOCK,
    BLOCK_ROWS,
    PREFETCH_DISTANCE,
    add_to,
    flush,
    over_vectors,
    split_range,
)
from ..vector.simd import (
    LANES,
    advance,
    horizontal_sum,
    load,
    mask_tail,
    prefetch,
    read,
    rounded,
    write,
    zeros,
)
from ..vector.streaming import should_stream, store_output
from .normalize import shifted_sums
from .operands import affine_or_default, are_ready
from .partial_sums import reducer


@helper
def _rescaled_factors(row: In, length: int, epsilon: float) -> tuple[Any, Any]:
    """The first factor is 1 / peak, so that no square leaves the range."""
    zero = rounded(0, row)
    peak = np.finfo(zero).tiny
    for at in range(length):
        peak = max(peak, abs(read(row, at)))
    unit = rounded(max(1 / peak, np.finfo(zero).tiny), row)
    square = shifted_sums(row, 0, length, zero, unit)[1] / max(length, 1)
    return unit, rounded(1 / math.hypot(math.sqrt(square), math.sqrt(epsilon) * unit), row)


@inlined
def _factors(row: In, length: int, squares: float, epsilon: float) -> tuple[Any, Any]:
    """inv_rms as two factors, which are in range even where it is not."""
    square = squares / length + epsilon
    if np.finfo(rounded(0, row)).tiny * 2.0**24 < square < math.inf:
        return rounded(1, row), rounded(1 / math.sqrt(square), row)
    return _rescaled_factors(row, length, epsilon)


@over_vectors
def _write(
    at: int, count: int, _: None, x: In, y: Out, scale: WideIn, factors: Any, streams: bool
) -> None:
    normalized = load(x, at, count) * factors[0] * factors[1]
    store_output(y, at, count, normalized * load(scale, at, count), streams)


@inlined
def _short_rows(
    first: int, last: int, epsilon: float, x: In, scale: WideIn, y: Out, inv_rms: WideOut
) -> None:
    """Rows shorter than a vector move as whole ones. Each overwrites what the last one spilled."""
    length = scale.size
    scales = load(scale, 0, length)
    for k in range(first, last):
        prefetch(x, k * length + PREFETCH_DISTANCE)
        row = mask_tail(load(x, k * length, LANES), length)
        unit, inverse = _factors(advance(x, k * length), length, horizontal_sum(row * row), epsilon)
        write(inv_rms, k, unit * inverse)
        if y.size:
            store_output(y, k * length, LANES, row * unit * inverse * scales, False)


@Tasks
def _forward(
    task: int,
    tasks: int,
    epsilon: float,
    streams: bool,
    x: In,
    scale: WideIn,
    y: Out,
    inv_rms: WideOut,
) -> None:
    length = scale.size
    first, last = split_range(inv_rms.size, task, tasks)
    if 0 < length < LANES:
        spilling = max(first, last - LANES // length)  # from here, past the task's own rows
        _short_rows(first, spilling, epsilon, x, scale, y, inv_rms)
        first = spilling
    for k in range(first, last):
        row = advance(x, k * length)
        squares = shifted_sums(row, 0, length, rounded(0, x), rounded(1, x))[1]
        factors = _factors(row, length, squares, epsilon)
        inv_rms[k] = factors[0] * factors[1]
        if y.size:
            _write(0, length, None, row, advance(y, k * length), scale, factors, streams)


@inlined
def _loss_scale(inv_rms: Any) -> float:
    """A power of two for y_grad, since a large inv_rms would magnify what underflows in g."""
    return 2.0 ** math.floor(math.log2(inv_rms) - 12) if inv_rms > 2.0**12 else 1.0


@over_vectors
def _add_terms(
    at: int, count: int, sums: Any, x: In, y_grad: In, scale: WideIn, row: Any, recent: WideOut
) -> Any:
    prefetch(x, at + PREFETCH_DISTANCE)
    prefetch(y_grad, at + PREFETCH_DISTANCE)
    inv_rms, loss_scale = row
    dy, xn = load(y_grad, at, count), load(x, at, count) * inv_rms
    add_to(recent, at, count, dy * xn)
    return sums + dy * loss_scale * load(scale, at, count) * xn


@over_vectors
def _write_gradient(
    at: int,
    count: int,
    _: None,
    x: In,
    y_grad: In,
    x_grad: Out,
    scale: WideIn,
    row: Any,
    streams: bool,
) -> None:
    inv_rms, loss_scale, slope, factor = row
    g = load(y_grad, at, count) * loss_scale * load(scale, at, count)
    store_output(x_grad, at, count, (g - load(x, at, count) * inv_rms * slope) * factor, streams)


@Tasks
def _backward(
    task: int,
    tasks: int,
    streams: bool,
    x: In,
    y_grad: In,
    scale: WideIn,
    inv_rms: WideIn,
    x_grad: Out,
    scale_grads: Sums,
    recent: WideOut,
) -> None:
    """`scale_grads` and `recent` are zeroed [tasks, length]. The caller adds up the first."""
    length = scale.size
    own, fresh = advance(scale_grads, task * length), advance(recent, task * length)
    first, last = split_range(inv_rms.size, task, tasks)
    for k in range(first, last):
        row, dy, slope = advance(x, k * length), advance(y_grad, k * length), 0.0
        inverse = inv_rms[k] if inv_rms[k] < math.inf else rounded(math.nan, x)
        loss_scale = rounded(_loss_scale(inverse), x)
        for start in range(0, length, BLOCK):
            stop = min(start + BLOCK, length)
            slope += horizontal_sum(
                _add_terms(start, stop, zeros(x), row, dy, scale, (inverse, loss_scale), fresh)
            )
        if x_grad.size:
            slope = slope / length + 0 * slope  # NaN if it overflowed, since x_grad may be finite
            factors = inverse, loss_scale, rounded(slope, x), inverse / loss_scale
            out = advance(x_grad, k * length)
            _write_gradient(0, length, None, row, dy, out, scale, factors, streams)
        if k == last - 1 or (k + 1 - first) % BLOCK_ROWS == 0:
            flush(0, length, None, fresh, own)


@Staged
def rms_norm(
    ctx: Context, x: TensorMeta, scale: TensorMeta | None, *, epsilon: float, begin_norm_axis: int
) -> StagedCall:
    meta, (rows, length) = x, matrix_shape(x, begin_norm_axis)
    tasks = min(task_count(2 * x.size * x.dtype.itemsize), max(rows, 1))
    forward = _forward.bind(x.dtype, tasks, epsilon, should_stream(x, 2, length))
    new_y = allocator(ctx.outputs.y, x.dtype)
    statistics, wide = x.shape[:begin_norm_axis], compute_dtype(x.dtype)

    def launch(x: Array, scale: Array, y: Array) -> Array:
        inv_rms = np.empty(statistics, wide)
        forward(x, affine_or_default(scale, 1, length, meta.dtype), y, inv_rms)
        return inv_rms

    def run(x: Array, scale: Array) -> tuple[Array, Array]:
        y = new_y()
        return y, launch(x, scale, y)

    if ctx.outputs.inv_rms:
        return StagedCall(run)
    return with_first_output(ctx.outputs, launch, is_recordable=are_ready(x.dtype, scale))


@Staged
def rms_norm_grad(
    ctx: Context, x: TensorMeta, *_: Any, epsilon: float, begin_norm_axis: int
) -> StagedCall:
    if x.size == 0:
        return all_zeros(ctx)
    meta, (rows, length), wide = x, matrix_shape(x, begin_norm_axis), compute_dtype(x.dtype)
    work = 3 * x.size * x.dtype.itemsize
    tasks = min(task_count(work), affordable_tasks(work, (8 + wide.itemsize) * length), rows)
    launch = _backward.bind(x.dtype, tasks, should_stream(x, 3, length))
    new_x_grad = allocator(ctx.outputs.x_grad, x.dtype)
    scale_grad = reducer(ctx.outputs[1:], length)

    def run(x: Array, scale: Array, inv_rms: Array, y_grad: Array) -> Any:
        x_grad, sums = new_x_grad(), np.zeros((tasks, length))
        scale, recent = affine_or_default(scale, 1, length, meta.dtype), np.zeros(sums.size, wide)
        launch(x, y_grad, scale, inv_rms, x_grad, sums, recent)
        return x_grad, *scale_grad(sums)

    return StagedCall(run)
