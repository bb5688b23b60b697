"""group_norm and its gradient: picks the loops for the layout, and allocates.

A gradient that comes near the limits of the dtype is left to the reference's scaled formula.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from placeops.kernels.common import all_zeros
from placeops.registry import Array, Context, Staged, StagedCall, TensorMeta, compute_dtype

from ....reference import group_norm as scaled
from ....threads import affordable_tasks, task_count
from ...runtime.memory import allocator, as_outputs, with_first_output
from ...vector.folding import folded_width
from ...vector.loops import BLOCK_ROWS
from ...vector.simd import LANES
from ...vector.streaming import should_stream
from ..operands import affine_or_default, are_ready
from ..partial_sums import reducer
from . import few_rows, nchw, nhwc
from .grad_range import check_range
from .schedule import bind_passes, schedule

_SILU_COST = 8
"""With silu, an element takes about as long as streaming this many times its bytes."""
_SMALLEST_PART_BYTES = 256 * 1024
"""Each part of a sample works out all of its groups' statistics again, which must stay cheap."""
_PADDING = 16
"""Sums between those of two tasks, so that their threads share no cache line."""


class _Layout(NamedTuple):
    loops: ModuleType
    units: int
    channels: int
    step: int
    """`span` for nchw, and `width` for nhwc."""
    repeats: int
    """How many times over the loops want each value of scale and bias."""
    saved_sums: int
    """How many sums a task of the gradient keeps between its two passes."""
    run: int
    """How many elements are written at a time."""


def _layout(x: TensorMeta, groups: int, data_layout: str) -> _Layout:
    batch, channels = x.shape[0], x.shape[1 if data_layout == "NCHW" else -1]
    spatial = x.size // (batch * channels)
    if data_layout == "NCHW" or spatial == 1:
        # With few positions, the work per channel outweighs that of repeating scale and bias.
        few = spatial < LANES // 2 or spatial <= min(LANES, batch // 8)
        span, repeats = (1, spatial) if few else (spatial, 1)
        spans = 0 if span == 1 else channels // groups
        run = channels // groups * spatial if span == 1 else span
        return _Layout(nchw, batch * groups, channels, span, repeats, 3 + 2 * spans, run)
    width = folded_width(spatial, channels)
    return _Layout(nhwc, batch, channels, width, 1, 3 * channels, width)


def _expand(vector: Array, absent: float, layout: _Layout, x: TensorMeta) -> Array:
    """scale or bias as the loops read it."""
    vector = affine_or_default(vector, absent, layout.channels, x.dtype)
    return vector if layout.repeats == 1 else vector.repeat(layout.repeats)


def bind_forward(
    x: TensorMeta,
    *affine: TensorMeta | None,
    groups: int,
    epsilon: float,
    data_layout: str,
    silu: bool = False,
) -> tuple[Callable[..., None], bool]:
    """`launch(x, scale, bias, y)`, and whether that is recordable.

    It also fills a mean and a variance if they follow.
    """
    meta, wide, layout = x, compute_dtype(x.dtype), _layout(x, groups, data_layout)
    size = x.size * x.dtype.itemsize
    most = max(size // _SMALLEST_PART_BYTES, 2, layout.units)
    tasks, parts = schedule(layout.units, (_SILU_COST if silu else 2) * size, most)
    settings = groups, layout.step, epsilon, layout.units, silu, should_stream(x, 2, layout.run)
    passes = bind_passes(layout.loops.forward, x.dtype, tasks, parts, *settings)
    ready = layout.repeats == 1 and are_ready(x.dtype, *affine)
    unwanted, unused = np.empty(0, wide), np.empty(0)

    def launch(
        x: Array,
        scale: Array,
        bias: Array,
        y: Array,
        mean: Array = unwanted,
        variance: Array = unwanted,
    ) -> None:
        if not ready:
            scale, bias = _expand(scale, 1, layout, meta), _expand(bias, 0, layout, meta)
        partials = unused if parts == 1 else np.empty(2 * tasks * groups)
        passes(x, scale, bias, y, mean, variance, partials)

    return launch, ready


@Staged
def group_norm(ctx: Context, x: TensorMeta, *affine: TensorMeta | None, **attrs: Any) -> StagedCall:
    if x.size == 0:
        return all_zeros(ctx)
    launch, is_recordable = bind_forward(x, *affine, **attrs)
    statistic = ctx.outputs.mean or ctx.outputs.variance
    if statistic is None:
        return with_first_output(ctx.outputs, launch, is_recordable=is_recordable)
    new_y = allocator(ctx.outputs.y, x.dtype)
    empty, shape, wide = np.empty, statistic.shape, statistic.dtype

    def run(x: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
        y, mean, variance = new_y(), empty(shape, wide), empty(shape, wide)
        launch(x, scale, bias, y, mean, variance)
        return y, mean, variance

    return StagedCall(run)


def _few_rows_grad(
    ctx: Context, meta: TensorMeta, layout: _Layout, tasks: int, epsilon: float
) -> Callable[..., Any]:
    rows, wide = meta.shape[0], compute_dtype(meta.dtype)
    sum_rows = few_rows.backward.bind(meta.dtype, min(tasks, rows), False, epsilon)
    write_columns = few_rows.backward.bind(meta.dtype, tasks, True, epsilon)
    new_x_grad = allocator(ctx.outputs.x_grad, meta.dtype)

    def run(x: Array, scale: Array, mean: Array, variance: Array, y_grad: Array) -> Any:
        x_grad, sums = new_x_grad(), [np.empty(layout.channels, wide) for _ in range(2)]
        arrays = x, y_grad, _expand(scale, 1, layout, meta), mean, variance, x_grad, *sums
        row_terms = np.empty(rows * few_rows.ROW_TERMS, wide)
        sum_rows(*arrays, row_terms)
        write_columns(*arrays, row_terms)
        return x_grad, *as_outputs(sums, ctx.outputs[1:])

    return run


def _bind_backward(
    ctx: Context, x: TensorMeta, *, groups: int, epsilon: float, data_layout: str
) -> Callable[..., Any]:
    meta, layout = x, _layout(x, groups, data_layout)
    work = 3 * x.size * x.dtype.itemsize
    if groups == 1 and x.size == x.shape[0] * layout.channels and x.shape[0] <= BLOCK_ROWS:
        return _few_rows_grad(ctx, x, layout, task_count(work), epsilon)
    wide, by_lanes = compute_dtype(x.dtype), layout.loops is nchw and layout.step == 1
    sums_bytes = 2 * (8 + by_lanes * wide.itemsize) * layout.channels * layout.repeats
    tasks, parts = schedule(layout.units, work, most=affordable_tasks(work, sums_bytes))
    settings = groups, layout.step, epsilon, should_stream(x, 3, layout.run)
    launch = bind_passes(layout.loops.backward, x.dtype, tasks, parts, *settings)
    new_x_grad = allocator(ctx.outputs.x_grad, x.dtype)
    affine_grads = reducer(ctx.outputs[1:], layout.channels, layout.repeats)

    def run(x: Array, scale: Array, mean: Array, variance: Array, y_grad: Array) -> Any:
        x_grad = new_x_grad()
        sums = np.empty((tasks, 2, layout.channels, layout.repeats))
        saved = np.empty(tasks * (layout.saved_sums + _PADDING))
        recent, scale = np.empty(by_lanes * sums.size, wide), _expand(scale, 1, layout, meta)
        launch(x, y_grad, scale, mean, variance, x_grad, sums, recent, saved)
        return x_grad, *affine_grads(sums)

    return run


@Staged
def group_norm_grad(ctx: Context, x: TensorMeta, *_: Any, **attrs: Any) -> StagedCall:
    if x.size == 0:
        return all_zeros(ctx)
    meta, channels = x, x.shape[1 if attrs["data_layout"] == "NCHW" else -1]
    check, backward = (
        check_range.bind(x.dtype, 1, attrs["epsilon"]),
        _bind_backward(ctx, x, **attrs),
    )

    def run(
        x: Array, scale: Array, bias: Array, mean: Array, variance: Array, y_grad: Array
    ) -> Any:
        scale, in_range = affine_or_default(scale, 1, channels, meta.dtype), np.empty(1)
        check(variance, scale, y_grad, in_range)
        if in_range[0]:
            return backward(x, scale, mean, variance, y_grad)
        x, y_grad = x.reshape(meta.shape), y_grad.reshape(meta.shape)  # layer_norm's are not
        saved = mean.reshape(len(x), -1), variance.reshape(len(x), -1)
        return scaled.group_norm_grad(ctx, x, scale.ravel(), None, *saved, y_grad, **attrs)

    return StagedCall(run)
