"""skip_layernorm. A row's sum stays in scratch, unrounded, for layer_norm's two passes."""

from __future__ import annotations

from typing import Any

import numpy as np

from placeops.kernels.common import all_zeros
from placeops.opdefs.common.rows import matrix_shape
from placeops.registry import Array, Context, Staged, StagedCall, TensorMeta

from ...threads import task_count
from ..runtime.jit import In, Out, WideIn, WideOut
from ..runtime.memory import allocator, with_first_output
from ..runtime.thread_pool import Tasks
from ..vector.loops import PREFETCH_DISTANCE, over_vectors, split_range
from ..vector.scratch import scratch_row
from ..vector.simd import LANES, advance, horizontal_sum, load, prefetch, rounded, store, zeros
from ..vector.streaming import should_stream
from .normalize import finish_moments, shifted_sums, write_normalized
from .operands import affine_or_default, are_ready


@over_vectors
def _add(at: int, count: int, terms: Any, x: In, y: In, row: WideOut, sums: Out) -> Any:
    prefetch(x, at + PREFETCH_DISTANCE)
    prefetch(y, at + PREFETCH_DISTANCE)
    values = load(x, at, count) + load(y, at, count)
    store(row, at, LANES, values)
    if sums.size > 0:
        prefetch(sums, at + PREFETCH_DISTANCE)
        store(sums, at, count, values)
    return terms + values


@Tasks
def _forward(
    task: int,
    tasks: int,
    epsilon: float,
    streams: bool,
    x: In,
    y: In,
    scale: WideIn,
    bias: WideIn,
    out: Out,
    sums: Out,
) -> None:
    """An output that is not wanted is empty."""
    length = scale.size
    row = scratch_row(length, scale.dtype)
    first, last = split_range(x.size // length, task, tasks)
    for at in range(first * length, last * length, length):
        terms = _add(0, length, zeros(x), advance(x, at), advance(y, at), row, advance(sums, at))
        if out.size:
            shift = rounded(horizontal_sum(terms) * (1 / length), x)
            linear, square = shifted_sums(row, 0, length, shift, rounded(1, x))
            mean, gain, offset, _ = finish_moments(
                row, 1, 0, length, shift, linear, square, epsilon
            )
            group = mean * rounded(0.5, x), gain, offset
            write_normalized(
                0, length, None, row, advance(out, at), group, scale, bias, (False, streams)
            )


@Staged
def skip_layernorm(
    ctx: Context,
    x: TensorMeta,
    y: TensorMeta,
    *affine: TensorMeta | None,
    epsilon: float,
    begin_norm_axis: int,
) -> StagedCall:
    if x.size == 0:
        return all_zeros(ctx)
    dtype, (rows, length) = x.dtype, matrix_shape(x, begin_norm_axis)
    tasks = min(task_count(4 * x.size * dtype.itemsize), rows)
    streams = should_stream(x, 3 if ctx.outputs.sum is None else 4, length)
    forward, unwanted = _forward.bind(dtype, tasks, epsilon, streams), np.empty(0, dtype)

    def launch(
        x: Array, y: Array, scale: Array, bias: Array, out: Array, sums: Array = unwanted
    ) -> None:
        forward(
            x,
            y,
            affine_or_default(scale, 1, length, dtype),
            affine_or_default(bias, 0, length, dtype),
            out,
            sums,
        )

    if ctx.outputs.sum is None:
        return with_first_output(ctx.outputs, launch, is_recordable=are_ready(dtype, *affine))
    new_out, new_sum = (allocator(meta, dtype) for meta in ctx.outputs)

    def run(x: Array, y: Array, scale: Array, bias: Array) -> tuple[Array, Array]:
        outputs = new_out(), new_sum()
        launch(x, y, scale, bias, *outputs)
        return outputs

    return StagedCall(run)
