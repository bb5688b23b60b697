"""conv2d's gradient in float32, with the channels last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.kernels.common import Axis
from placeops.opdefs.common.convolution import explicit
from placeops.opdefs.common.windows import Window
from placeops.registry import Array, Context, Staged, TensorMeta, require_host_memory

from ...threads import task_count
from ..linalg.gemm.blocked import Rows, stage_gemm
from ..linalg.gemm.epilogue import ABSENT
from ..primitives.strided import stage_transpose
from ..runtime.jit import In, Sums
from ..runtime.memory import FLOAT32, aligned
from ..runtime.pointers import Table, divide
from ..runtime.thread_pool import Tasks
from ..vector.loops import BLOCK_ROWS, accumulate, over_vectors, split_range
from ..vector.simd import advance, load, zeros
from .conv2d import depthwise
from .conv2d.direct import stage_padding
from .conv2d.forward import stage_nhwc
from .conv2d.problem import TO_FIRST, TO_LAST, ConvProblem


def _stage_filter_grad(problem: ConvProblem) -> Callable[[Array, Array], Array]:
    """A product whose terms are the pixels, and whose rows of A are the taps' channels."""
    _, channels, filters, groups, h, w = problem
    (pad, windows), depth, columns = stage_padding(problem), channels // groups, filters // groups
    line = windows.line_stride // h.stride
    rows = Rows(h.kernel, w.kernel, depth, h.dilation * line, w.dilation * channels, 1)
    require_host_memory(16 * windows.images * windows.lines * windows.pixels)
    starts = sum(np.ix_(*(np.arange(windows[k]) * windows[k + 3] for k in range(3))))
    gemm = stage_gemm(rows, np.ravel(starts), 1, columns, batch=[Axis(groups, (depth, columns))])
    by_taps = TensorMeta((groups, problem.taps, depth, columns), FLOAT32)
    by_filters = stage_transpose(by_taps, (0, 3, 2, 1)).run

    def run(x: Array, grad: Array) -> Array:
        gemm(filters, pad(x), grad, ABSENT, ABSENT, found := aligned(by_taps.shape, FLOAT32))
        return by_filters(found)

    return run


@over_vectors
def _add_products(
    at: int, count: int, _: None, x: In, step: int, grad: In, channels: int, pixels: int, sums: Sums
) -> None:
    even = odd = zeros(x)
    for k in range(0, pixels - 1, 2):
        even += load(x, k * step + at, count) * load(grad, k * channels + at, count)
        odd += load(x, (k + 1) * step + at, count) * load(grad, (k + 1) * channels + at, count)
    if pixels & 1:
        k = pixels - 1
        even += load(x, k * step + at, count) * load(grad, k * channels + at, count)
    accumulate(sums, at, count, even + odd)


@Tasks.for_dtypes("float32")
def _depthwise_filter_grad(
    task: int, tasks: int, channels: int, grid: Table, taps: Table, x: In, grad: In, sums: Sums
) -> None:
    """`grid` is the Rows of the padded x, and `taps` has offsets. Each task has its own sums."""
    first, last = split_range(grid[0] * grid[1], task, tasks)
    for index in range(first, last):
        image, line = divide(index, grid[1])
        span = max(min(2 * BLOCK_ROWS, 2048 // channels), 16)
        for left in range(0, grid[2], span):
            window = advance(x, image * grid[3] + line * grid[4] + left * grid[5])
            own, pixels = (
                advance(grad, (index * grid[2] + left) * channels),
                min(grid[2] - left, span),
            )
            for k in range(taps.size):
                source, target = (
                    advance(window, taps[k]),
                    advance(sums, (task * taps.size + k) * channels),
                )
                _add_products(0, channels, None, source, grid[5], own, channels, pixels, target)


def _stage_depthwise_filter_grad(problem: ConvProblem) -> Callable[[Array, Array], Array]:
    batch, channels, _, _, h, w = problem
    (pad, windows), lines = stage_padding(problem), batch * h.out_size
    down = np.arange(h.kernel) * (h.dilation * windows.line_stride // h.stride)
    taps = np.add.outer(down, np.arange(w.kernel) * (w.dilation * channels))
    tasks = min(task_count(2 * lines * w.out_size * channels * problem.taps), lines)
    launch = _depthwise_filter_grad.bind(FLOAT32, tasks, channels, np.array(windows), taps)

    def run(x: Array, grad: Array) -> Array:
        launch(pad(x), grad, sums := np.zeros((tasks, problem.taps, channels)))
        with np.errstate(all="ignore"):
            return sums.sum(0).T.astype(FLOAT32, order="C")

    return run


def _reversed(x: Window) -> Window:
    """Over the gradient, with stride - 1 zeros between its pixels. Its padding may be negative."""
    size, before = (x.out_size - 1) * x.stride + 1, x.span - 1 - x.before
    return Window(size, x.kernel, 1, x.dilation, before, x.size + x.span - 1 - size - before)


def _stage_input_grad(ctx: Context, problem: ConvProblem) -> Callable[[Array, Array], Array]:
    """A convolution with the filters mirrored, where that wastes little on zeros."""
    batch, channels, filters, groups, h, w = problem
    attrs = {"groups": groups, "data_format": "NHWC", **explicit((h, w))}

    def scattered(grad: Array, filter: Array) -> Array:
        op = "placeops::conv2d_transpose"
        return ctx.run_op(op, grad, filter, output_size=(h.size, w.size), **attrs)

    back = ConvProblem(batch, filters, channels, groups, _reversed(h), _reversed(w))
    is_cropped = min(back.h.before, back.h.after, back.w.before, back.w.after) < 0
    if is_cropped or h.stride * w.stride > (4 if depthwise.is_applicable(problem) else 1):
        return scattered
    convolve, spread_shape = stage_nhwc(back)[0], (batch, back.h.size, back.w.size, filters)

    def run(grad: Array, filter: Array) -> Array:
        if not np.isfinite(filter).all():  # its products with the zeros must not count
            return scattered(grad, filter)
        if grad.shape != spread_shape:
            dense, grad = grad, np.zeros(spread_shape, FLOAT32)
            grad[:, :: h.stride, :: w.stride] = dense
        mirrored = filter.reshape(groups, filters // groups, -1, problem.taps)[..., ::-1]
        mirrored = np.ascontiguousarray(mirrored.swapaxes(1, 2))
        out = aligned((batch, h.size, w.size, channels), FLOAT32)
        convolve(grad, mirrored.reshape(channels, -1, h.kernel, w.kernel), None, None, out)
        return out

    return run


@Staged
def conv2d_grad(
    ctx: Context, input: TensorMeta, filter: TensorMeta, out_grad: TensorMeta, **attrs: Any
) -> Callable[..., Any]:
    problem, (wants_input, wants_filter) = ConvProblem.of(input, filter, **attrs), ctx.outputs
    stage = _stage_depthwise_filter_grad if depthwise.is_applicable(problem) else _stage_filter_grad
    of_input = _stage_input_grad(ctx, problem) if wants_input else None
    of_filter = stage(problem) if wants_filter else None

    def moved(meta: TensorMeta, perm: tuple[int, ...]) -> Callable[[Array], Array]:
        return stage_transpose(meta, perm).run if attrs["data_format"] == "NCHW" else lambda x: x

    last = TensorMeta(tuple(input.shape[axis] for axis in TO_LAST), FLOAT32)
    move_input, move_grad, move_back = (
        *(moved(x, TO_LAST) for x in (input, out_grad)),
        moved(last, TO_FIRST),
    )

    def run(x: Array, weights: Array, grad: Array) -> tuple[Array, Array]:
        grad = move_grad(grad)
        return (
            of_input and move_back(of_input(grad, weights)),
            of_filter and of_filter(move_input(x), grad).reshape(filter.shape),
        )

    return run
