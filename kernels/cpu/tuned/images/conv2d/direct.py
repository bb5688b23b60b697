"""Convolution as a product whose rows of A are windows of the image, read where they lie."""

from __future__ import annotations

import functools
from collections.abc import Callable

from placeops.kernels.common import Axis
from placeops.registry import Array, require_host_memory

from ....constants import derived
from ....threads import task_count
from ...linalg.gemm.blocked import Rows, stage_gemm
from ...linalg.gemm.packing import packed, packed_size
from ...runtime.jit import In, Out
from ...runtime.memory import FLOAT32, aligned
from ...runtime.pointers import divide
from ...runtime.thread_pool import Tasks
from ...vector.loops import copy, split_range
from ...vector.simd import advance
from .problem import ConvProblem


@Tasks.for_dtypes("float32")
def _pad(
    task: int,
    tasks: int,
    height: int,
    length: int,
    lines: int,
    pitch: int,
    top: int,
    left: int,
    x: In,
    out: Out,
) -> None:
    """Images of `height` lines of `length` elements become `lines` of `pitch`."""
    first, last = split_range(out.size // pitch, task, tasks)
    for index in range(first, last):
        image, line = divide(index, lines)
        target = out[index * pitch : (index + 1) * pitch]
        if top <= line < top + height:
            target[:left] = 0
            copy(0, length, None, advance(x, (image * height + line - top) * length), target[left:])
            target[left + length :] = 0
        else:
            target[:] = 0


def stage_padding(problem: ConvProblem) -> tuple[Callable[[Array], Array], Rows]:
    """A function that pads the images, and where each window then starts."""
    batch, channels, _, _, h, w = problem
    lines, pitch = h.span + h.slack, (w.span + w.slack) * channels
    rows = Rows(batch, h.out_size, w.out_size, lines * pitch, h.stride * pitch, w.stride * channels)
    if (lines, pitch) == (h.size, w.size * channels):
        return lambda x: x, rows
    size = batch * lines * pitch
    require_host_memory(4 * size)
    sizes = h.size, w.size * channels, lines, pitch, h.before, w.before * channels
    launch = _pad.bind(FLOAT32, task_count(8 * size), *sizes)

    def run(x: Array) -> Array:
        padded = aligned((size,), FLOAT32)
        launch(x, padded)
        return padded

    return run, rows


def pack_filter(problem: ConvProblem, filter: Array) -> Array:
    taps, groups = problem.taps, problem.groups
    depth = taps * problem.channels // groups
    return packed(filter, groups, depth, problem.filters // groups, transposed=True, taps=taps)


def stage(problem: ConvProblem, activation: str) -> Callable[..., None]:
    _, channels, filters, groups, h, w = problem
    (pad, rows), pack = stage_padding(problem), functools.partial(pack_filter, problem)
    pitch = rows.line_stride // h.stride
    runs, depth = [i * h.dilation * pitch for i in range(h.kernel)], channels // groups
    if groups == w.dilation == 1:  # a line of the window is one run
        length = w.kernel * channels
    else:
        runs, length = (
            [at + j * w.dilation * channels for at in runs for j in range(w.kernel)],
            depth,
        )
    columns = filters // groups
    each = Axis(groups, (depth, packed_size(len(runs) * length, columns)))
    gemm = stage_gemm(
        rows, runs, length, columns, batch=[each], side_by_side=True, activation=activation
    )
    layout = "filters", groups

    def launch(x: Array, filter: Array, bias: Array, residual: Array, out: Array) -> None:
        gemm(0, pad(x), derived(filter, layout, pack), bias, residual, out)

    return launch
