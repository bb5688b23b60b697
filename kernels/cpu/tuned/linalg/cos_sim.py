"""cos_sim and its gradient in one pass over memory. Only a row that needs it is rescaled."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from placeops.kernels.common import all_zeros
from placeops.registry import Array, Context, Staged, StagedCall, TensorMeta

from ...threads import affordable_tasks, task_count
from ..norms.normalize import largest_magnitude
from ..norms.partial_sums import reducer
from ..runtime.jit import In, Out, Sums, helper, inlined
from ..runtime.memory import allocator, with_output
from ..runtime.thread_pool import Tasks
from ..vector.loops import BLOCK, PREFETCH_DISTANCE, accumulate, over_vectors, split_range
from ..vector.simd import (
    advance,
    horizontal_sum,
    load,
    prefetch,
    read,
    rounded,
    write,
    zeros,
)
from ..vector.streaming import should_stream, store_output


@over_vectors
def _add_products(at: int, count: int, sums: Any, x: In, y: In, x_unit: Any, y_unit: Any) -> Any:
    prefetch(x, at + PREFETCH_DISTANCE)
    prefetch(y, at + PREFETCH_DISTANCE)
    a, b = load(x, at, count) * x_unit, load(y, at, count) * y_unit
    return sums[0] + a * a, sums[1] + b * b, sums[2] + a * b


@inlined
def _products(x: In, y: In, length: int, x_unit: Any, y_unit: Any) -> tuple[float, float, float]:
    xx = yy = xy = 0.0
    for start in range(0, length, BLOCK):
        none = (zeros(x), zeros(x), zeros(x))
        sums = _add_products(start, min(start + BLOCK, length), none, x, y, x_unit, y_unit)
        xx, yy, xy = (
            xx + horizontal_sum(sums[0]),
            yy + horizontal_sum(sums[1]),
            xy + horizontal_sum(sums[2]),
        )
    return xx, yy, xy


@helper
def _unit(x: In, length: int) -> Any:
    """A normal power of two that brings the row's largest magnitude near 1."""
    limit = -np.finfo(rounded(0, x)).minexp
    exponent = math.frexp(largest_magnitude(x, length))[1]
    return rounded(math.ldexp(1.0, -max(-limit, min(limit, exponent))), x)


@inlined
def _measure(x: In, y: In, length: int) -> tuple[Any, float, Any, float, float]:
    """For x and then y, a unit and 1 / ‖row * unit‖, which is 0 for a zero row; and the cosine."""
    x_unit = y_unit = rounded(1, x)
    xx, yy, xy = _products(x, y, length, x_unit, y_unit)
    bound = 2.0 ** (np.finfo(x_unit).maxexp // 2)
    if not (1 / bound < xx < bound and 1 / bound < yy < bound):
        x_unit, y_unit = _unit(x, length), _unit(y, length)
        xx, yy, xy = _products(x, y, length, x_unit, y_unit)
    x_inverse = 0.0 if xx == 0 else 1 / math.sqrt(xx)
    y_inverse = 0.0 if yy == 0 else 1 / math.sqrt(yy)
    return x_unit, x_inverse, y_unit, y_inverse, xy * x_inverse * y_inverse


@Tasks
def _forward(task: int, tasks: int, length: int, y_step: int, x: In, y: In, out: Out) -> None:
    first, last = split_range(out.size, task, tasks)
    for row in range(first, last):
        cosine = _measure(advance(x, row * length), advance(y, row * y_step), length)[4]
        write(out, row, 1.0 if cosine > 1 else -1.0 if cosine < -1 else cosine)


@inlined
def _factors(x: In, unit: Any, inverse: float, out_grad: Any) -> tuple[Any, Any, Any, Any]:
    """A row's unit and inverse norm, and out_grad / ‖row‖ as two factors that are in range."""
    first, second = rounded(out_grad * inverse, x), unit
    if unit != 1 or abs(first) == math.inf:
        mantissa, exponent = math.frexp(out_grad)
        exponent += math.frexp(unit)[1] - 1
        first = rounded(math.ldexp(mantissa * inverse, exponent - exponent // 2), x)
        second = rounded(math.ldexp(1.0, exponent // 2), x)
    return unit, rounded(inverse, x), first, second


@inlined
def _gradient(own: Any, other: Any, cosine: Any, factors: Any) -> Any:
    """From unit rows, and the `_factors` of the first."""
    return (other - own * cosine) * factors[2] * factors[3]


@over_vectors
def _write_gradients(
    at: int,
    count: int,
    _: None,
    x: In,
    y: In,
    cosine: Any,
    of_x: Any,
    of_y: Any,
    x_grad: Out,
    y_grad: Out,
    y_sums: Sums,
    streams: bool,
) -> None:
    a, b = load(x, at, count) * of_x[0] * of_x[1], load(y, at, count) * of_y[0] * of_y[1]
    if x_grad.size > 0:
        store_output(x_grad, at, count, _gradient(a, b, cosine, of_x), streams)
    if y_grad.size > 0:
        store_output(y_grad, at, count, _gradient(b, a, cosine, of_y), streams)
    if y_sums.size > 0:
        accumulate(y_sums, at, count, _gradient(b, a, cosine, of_y))


@Tasks
def _backward(
    task: int,
    tasks: int,
    length: int,
    y_step: int,
    streams: bool,
    x: In,
    y: In,
    out_grad: In,
    x_grad: Out,
    y_grad: Out,
    y_sums: Sums,
) -> None:
    """An unwanted output is empty. For a broadcast y, `y_sums` is zeroed [tasks, length]."""
    first, last = split_range(out_grad.size, task, tasks)
    for row in range(first, last):
        at, g = row * length, read(out_grad, row)
        xs, ys = advance(x, at), advance(y, row * y_step)
        x_unit, x_inverse, y_unit, y_inverse, cosine = _measure(xs, ys, length)
        of_x, of_y = _factors(x, x_unit, x_inverse, g), _factors(x, y_unit, y_inverse, g)
        sums = advance(y_sums, task * length)
        _write_gradients(
            0,
            length,
            None,
            xs,
            ys,
            rounded(cosine, x),
            of_x,
            of_y,
            advance(x_grad, at),
            advance(y_grad, at),
            sums,
            streams,
        )


def _sizes(x: TensorMeta, y: TensorMeta) -> tuple[int, int, int]:
    """The rows' length, the step from one row of y to the next, and the cost of reading them."""
    rows, length = x.shape[0], x.size // x.shape[0]
    per_row = 256  # its sums, root and quotient take as long as this many bytes
    return (
        length,
        length if y.shape[0] == rows else 0,
        (x.size + y.size) * x.dtype.itemsize + per_row * rows,
    )


@Staged
def cos_sim(ctx: Context, x: TensorMeta, y: TensorMeta) -> StagedCall:
    if x.size == 0:
        return all_zeros(ctx)
    length, y_step, work = _sizes(x, y)
    tasks = min(task_count(work), x.shape[0])
    launch = _forward.bind(x.dtype, tasks, length, y_step)
    return with_output(ctx.outputs, launch, is_recordable=True)


@Staged
def cos_sim_grad(ctx: Context, x: TensorMeta, y: TensorMeta, *_: TensorMeta) -> StagedCall:
    if x.size == 0:
        return all_zeros(ctx)
    length, y_step, work = _sizes(x, y)
    tasks = min(task_count(2 * work), x.shape[0])
    summed = y_step == 0 and ctx.outputs.y_grad is not None
    tasks = min(tasks, affordable_tasks(2 * work, 8 * length)) if summed else tasks
    streams = should_stream(x, 4 if y_step else 2, length)
    launch = _backward.bind(x.dtype, tasks, length, y_step, streams)
    new_x_grad = allocator(ctx.outputs.x_grad, x.dtype)
    new_y_grad = allocator(None if summed else ctx.outputs.y_grad, x.dtype)
    summed_y_grad = reducer([ctx.outputs.y_grad if summed else None], length)

    def run(x: Array, y: Array, out: Array, out_grad: Array) -> Any:
        x_grad, y_grad, y_sums = new_x_grad(), new_y_grad(), np.zeros((tasks * summed, length))
        launch(x, y, out_grad, x_grad, y_grad, y_sums)
        return x_grad, summed_y_grad(y_sums)[0] if summed else y_grad

    return StagedCall(run)
