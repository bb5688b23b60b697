"""softmax and its gradient, on x as [outer, length, inner]: picks the loops, and allocates."""

import math

from placeops.kernels.common import all_zeros, ceil_div
from placeops.registry import Context, Staged, StagedCall, TensorMeta

from ....threads import task_count
from ...runtime.memory import with_output
from ...runtime.thread_pool import Tasks
from ...vector.streaming import should_stream
from . import columns, rows


def _plan(
    ctx: Context, axis: int, along_rows: Tasks, down_columns: Tasks, *settings: bool, passes: int
) -> StagedCall:
    """An element takes about as long as `passes` passes over memory."""
    meta = ctx.outputs
    if meta.size == 0:
        return all_zeros(ctx)
    length, inner = meta.shape[axis], math.prod(meta.shape[axis + 1 :])
    tasks = task_count(passes * meta.size * meta.dtype.itemsize)
    if inner == 1:
        launch = along_rows.bind(meta.dtype, min(tasks, meta.size // length), length, *settings)
    else:
        outer = math.prod(meta.shape[:axis])
        width = columns.tile_width(outer, length, inner, tasks)
        tasks = min(tasks, outer * ceil_div(inner, width))
        launch = down_columns.bind(meta.dtype, tasks, length, inner, width, *settings)
    return with_output(meta, launch, is_recordable=True)


@Staged
def softmax(ctx: Context, x: TensorMeta, *, axis: int) -> StagedCall:
    return _plan(ctx, axis, rows.forward, columns.forward, passes=8)


@Staged
def softmax_grad(ctx: Context, out: TensorMeta, _: TensorMeta, *, axis: int) -> StagedCall:
    streams = should_stream(out, 3, math.prod(out.shape[axis + 1 :] or out.shape[axis:]))
    return _plan(ctx, axis, rows.backward, columns.backward, streams, passes=3)
