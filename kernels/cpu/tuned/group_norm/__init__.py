"""group_norm and its gradient: picks the loops for the layout, and allocates."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from placeops.kernels.common import all_zeros
from placeops.registry import Array, Context, Staged, TensorMeta, compute_dtype

from ...threads import affordable_tasks, task_count
from ..loops import BLOCK_ROWS
from ..memory import add_up, allocator, as_outputs
from ..simd import LANES
from . import columns, few_rows, runs
from .schedule import bind_passes, schedule

_WIDEST_FOLDED_ROW = 1024


class _Layout(NamedTuple):
    loops: ModuleType
    units: int
    channels: int
    step: int
    """`span` for runs, and `width` for columns."""
    repeats: int
    """How many times over the loops want each value of scale and bias."""
    saved_sums: int
    """How many sums a task of the gradient keeps between its two passes."""


def _layout(x: TensorMeta, groups: int, data_layout: str) -> _Layout:
    batch, channels = x.shape[0], x.shape[1 if data_layout == "NCHW" else -1]
    spatial = x.size // (batch * channels)
    if data_layout == "NCHW" or spatial == 1:
        # With few positions, the work per channel outweighs that of repeating scale and bias.
        few = spatial < LANES // 2 or spatial <= min(LANES, batch // 8)
        span, repeats = (1, spatial) if few else (spatial, 1)
        spans = 0 if span == 1 else channels // groups
        return _Layout(runs, batch * groups, channels, span, repeats, 3 + 2 * spans)
    fold = LANES // math.gcd(channels, LANES)
    if fold * channels > _WIDEST_FOLDED_ROW or spatial < 2 * fold:
        fold = 1
    return _Layout(columns, batch, channels, fold * channels, 1, 3 * channels)


def _expand(vector: Array, absent: float, layout: _Layout, x: TensorMeta) -> Array:
    """scale or bias as the loops read it."""
    wide = compute_dtype(x.dtype)
    if vector is None:
        return np.full(layout.channels * layout.repeats, absent, wide)
    vector = vector.astype(wide, copy=False)
    return vector if layout.repeats == 1 else vector.repeat(layout.repeats)


@Staged
def group_norm(
    ctx: Context,
    x: TensorMeta,
    *affine: TensorMeta | None,
    groups: int,
    epsilon: float,
    data_layout: str,
) -> Callable[..., Any]:
    if x.size == 0:
        return all_zeros(ctx)
    meta, dtype, wide, layout = x, x.dtype, compute_dtype(x.dtype), _layout(x, groups, data_layout)
    tasks, parts = schedule(layout.units, 2 * x.size * dtype.itemsize)
    launch = bind_passes(layout.loops.forward, dtype, tasks, parts, groups, layout.step, epsilon)
    ready = layout.repeats == 1 and all(each and each.dtype == wide for each in affine)
    new_y, wanted = allocator(ctx.outputs.y, dtype), ctx.outputs.mean or ctx.outputs.variance
    statistics = wanted.shape if wanted else x.shape[0] * groups
    empty, unused = np.empty, np.empty(0)

    def run(x: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
        if not ready:
            scale, bias = _expand(scale, 1, layout, meta), _expand(bias, 0, layout, meta)
        y, mean, variance = new_y(), empty(statistics, wide), empty(statistics, wide)
        launch(
            x, scale, bias, y, mean, variance, unused if parts == 1 else empty(2 * tasks * groups)
        )
        return y, mean, variance

    return run


def _few_rows_grad(
    ctx: Context, meta: TensorMeta, layout: _Layout, tasks: int, epsilon: float
) -> Callable[..., Any]:
    rows, wide = meta.shape[0], compute_dtype(meta.dtype)
    sum_rows = few_rows.backward.bind(meta.dtype, min(tasks, rows), False, epsilon)
    write_columns = few_rows.backward.bind(meta.dtype, tasks, True, epsilon)
    new_x_grad = allocator(ctx.outputs.x_grad, meta.dtype)

    def run(
        x: Array, scale: Array, bias: Array, mean: Array, variance: Array, y_grad: Array
    ) -> Any:
        x_grad, sums = new_x_grad(), [np.empty(layout.channels, wide) for _ in range(2)]
        arrays = x, y_grad, _expand(scale, 1, layout, meta), mean, variance, x_grad, *sums
        lines = np.empty(rows * few_rows.LINE, wide)
        sum_rows(*arrays, lines)
        write_columns(*arrays, lines)
        return x_grad, *as_outputs(sums, ctx.outputs[1:])

    return run


@Staged
def group_norm_grad(
    ctx: Context, x: TensorMeta, *_: Any, groups: int, epsilon: float, data_layout: str
) -> Callable[..., Any]:
    if x.size == 0:
        return all_zeros(ctx)
    meta, layout = x, _layout(x, groups, data_layout)
    work = 3 * x.size * x.dtype.itemsize
    if groups == 1 and x.size == x.shape[0] * layout.channels and x.shape[0] <= BLOCK_ROWS:
        return _few_rows_grad(ctx, x, layout, task_count(work), epsilon)
    wide, by_lanes = compute_dtype(x.dtype), layout.loops is runs and layout.step == 1
    sums_bytes = 2 * (8 + by_lanes * wide.itemsize) * layout.channels * layout.repeats
    tasks, parts = schedule(layout.units, work, most=affordable_tasks(work, sums_bytes))
    launch = bind_passes(layout.loops.backward, x.dtype, tasks, parts, groups, layout.step, epsilon)
    new_x_grad = allocator(ctx.outputs.x_grad, x.dtype)

    def run(
        x: Array, scale: Array, bias: Array, mean: Array, variance: Array, y_grad: Array
    ) -> Any:
        x_grad = new_x_grad()
        sums = np.zeros((tasks, 2, layout.channels, layout.repeats))
        saved = np.empty(tasks * layout.saved_sums)
        recent, scale = np.zeros(by_lanes * sums.size, wide), _expand(scale, 1, layout, meta)
        launch(x, y_grad, scale, mean, variance, x_grad, sums, recent, saved)
        return x_grad, *add_up(sums, (0, 3), ctx.outputs[1:])

    return run
