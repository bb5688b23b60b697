"""Launches direct.cu and depthwise_filter_grad.cu."""

import math

from placeops.kernels.common import ceil_div
from placeops.registry import compute_dtype

from ...generated import copy, total
from ...schedule import WARP, Buffer, Schedule, next_power_of_two, vector_width
from ...sources import Source
from ...views import Strided
from ..epilogue import ACTIVATIONS, NO_EPILOGUE, Epilogue
from .problem import Problem

_THREADS, _TAPS = 256, 9
_BLOCKS_PER_MULTIPROCESSOR = 4
_STEPS = 8, 256
"""The fewest pixels that are worth a thread's reduction, and the most that it adds up."""


def _width(problem: Problem, *others: Buffer | None) -> int:
    if not problem.channels_last or problem.depth * problem.filters > 1:
        return 1
    buffers = problem.x.buffer, problem.out.buffer, *others
    return vector_width(problem.x.dtype, problem.groups, *buffers)


def convolve(
    schedule: Schedule,
    problem: Problem,
    epilogue: Epilogue = NO_EPILOGUE,
    *,
    is_transposed: bool = False,
    unless_zero: Buffer | None = None,
) -> None:
    """Given `unless_zero`, the kernel does nothing if that number is 0."""
    filter, dtype, (bias, residual, activation) = problem.filter, problem.x.dtype, epilogue
    width = _width(problem, bias, residual)
    if width > 1:
        by_taps = filter.transpose(1, 2, 3, 4, 0)
        packed = Strided.of(schedule.scratch(filter.size, dtype), by_taps.shape)
        copy(schedule, by_taps, packed)
        filter = packed.transpose(4, 0, 1, 2, 3)
    vectors = problem.out.size // width
    blocks = ceil_div(vectors, _THREADS)
    schedule.launch(
        Source.of(
            "fused/convolution/direct.cu",
            T=dtype,
            X=dtype,
            Bias=bias.dtype if bias else dtype,
            V=width,
            TRANSPOSED=is_transposed,
            IS_DEEP=problem.depth > 1,
            ACTIVATION=ACTIVATIONS[activation],
        ),
        "direct_convolution",
        min(blocks, _BLOCKS_PER_MULTIPROCESSOR * schedule.multiprocessors)
        if unless_zero
        else blocks,
        _THREADS,
        x=problem.x.buffer,
        filter=filter.buffer,
        bias=bias,
        residual=residual,
        unless_zero=unless_zero,
        out=problem.out.buffer,
        vectors=vectors,
        filter_strides=(*filter.strides[:2], *filter.strides[3:]),
        channel_vectors=problem.groups * problem.filters // width,
        group_filters=problem.filters,
        depth=problem.depth,
        channels_last=problem.channels_last,
        input=problem.input_fields(),
    )


def filter_gradient(schedule: Schedule, problem: Problem) -> None:
    """Writes `filter`, whose depth is 1, from x and the gradient in `out`."""
    grad, width, filters = problem.out, _width(problem), problem.groups * problem.filters
    columns = next_power_of_two(filters // width, 1, WARP if problem.channels_last else 1)
    strips, tap_runs = ceil_div(filters // width, columns), ceil_div(problem.taps, _TAPS)
    pixels, step = math.prod(grad.shape[:3]), _THREADS // columns
    to_fill = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * schedule.multiprocessors, strips * tap_runs)
    chunk = step * min(max(ceil_div(pixels, step * to_fill), _STEPS[0]), _STEPS[1])
    parts, size = ceil_div(pixels, chunk), problem.filter.size
    partials = schedule.scratch(parts * size, compute_dtype(grad.dtype))
    schedule.launch(
        Source.of("fused/convolution/depthwise_filter_grad.cu", T=grad.dtype, V=width, TAPS=_TAPS),
        "depthwise_filter_grad",
        parts * tap_runs * strips,
        _THREADS,
        x=problem.x.buffer,
        grad=grad.buffer,
        partials=partials,
        pixels=pixels,
        chunk=chunk,
        filters=filters,
        grad_strides=grad.strides[::2],
        strips=strips,
        tap_runs=tap_runs,
        group_filters=problem.filters,
        columns=columns,
        input=problem.input_fields(),
    )
    total(
        schedule, Strided.of(partials, (parts, size)), Strided.of(problem.filter.buffer, (1, size))
    )
