"""The three operations on a convolution's arrays: each computes one of them from the other two."""

from typing import Any

from placeops.kernels.loops.calls import dense
from placeops.kernels.loops.ir import Loop, Nest, Node, View
from placeops.opdefs.common.windows import nchw, windows_of
from placeops.opdefs.images.conv2d_transpose import output_windows
from placeops.registry import compute_dtype

from ...generated import queue
from ...schedule import Buffer, Schedule
from ..epilogue import NO_EPILOGUE, Epilogue
from . import direct, products
from .problem import Problem, phases

_MOST_DIRECT_TERMS = 1024


def of_conv2d(
    x: Buffer, filter: Buffer, out: Buffer, *, groups: int, data_format: str, **window: Any
) -> Problem:
    windows = windows_of(nchw(x.shape, data_format)[2:], filter.shape[2:], **window)
    return Problem.of(x, filter, out, windows, groups, data_format)


def of_conv2d_transpose(
    x: Buffer, filter: Buffer, out: Buffer, *, groups: int, data_format: str, **window: Any
) -> Problem:
    """The convolution that it is the transpose of, from out to x."""
    windows = output_windows(nchw(x.shape, data_format)[2:], filter.shape[2:], **window)
    return Problem.of(out, filter, x, windows, groups, data_format)


def _is_depthwise(problem: Problem) -> bool:
    """Would its products be many, and each of a vector?"""
    fewer, more = sorted([problem.depth, problem.filters])
    return fewer == 1 and more <= problem.groups


def _is_direct(problem: Problem) -> bool:
    return _is_depthwise(problem) and problem.depth * problem.taps <= _MOST_DIRECT_TERMS


def convolve(schedule: Schedule, problem: Problem, epilogue: Epilogue = NO_EPILOGUE) -> None:
    """Writes `out`."""
    if problem.x.size and problem.filter.size:
        (direct if _is_direct(problem) else products).convolve(schedule, problem, epilogue)
    else:
        epilogue.apply_to_zeros(schedule, problem.out, (0, 0, 0, problem.filters, 1))


def transpose(schedule: Schedule, problem: Problem) -> None:
    """Writes `x`, with the transpose of the convolution applied to `out`."""
    problem = problem.reversed()
    if not (problem.x.size and problem.filter.size):
        schedule.zero(problem.out.buffer)
    elif _is_direct(problem):
        direct.convolve(schedule, problem, is_transposed=True)
    else:
        parts = list(phases(problem))
        if sum(each.out.size for each in parts) < problem.out.size:
            schedule.zero(problem.out.buffer)
        for each in parts:
            products.convolve(schedule, each)
        # The transpose has no terms for the padding, whose zeros an infinite weight makes NaN.
        if any(each.reads_padding for each in parts):
            flag = _zero_if_finite(schedule, problem.filter.buffer)
            direct.convolve(schedule, problem, is_transposed=True, unless_zero=flag)


def _zero_if_finite(schedule: Schedule, x: Buffer) -> Buffer:
    """Σ(x - x)."""
    flag, shape = schedule.scratch(1, wide := compute_dtype(x.dtype)), (x.size,)
    steps = ("cast", (0,)), ("subtract", (1, 1)), ("reduce_sum", (2,))
    loop = Loop((x.dtype.name,), tuple(Node(op, given, wide.name) for op, given in steps), (3,))
    queue(schedule, Nest(loop, shape, (0,), (dense(0, shape), View(1, 0, (0,)))), [x, flag])
    return flag


def filter_gradient(schedule: Schedule, problem: Problem) -> None:
    """Writes `filter`, from x and the gradient in `out`."""
    if not (problem.x.size and problem.out.size):
        schedule.zero(problem.filter.buffer)
    elif _is_depthwise(problem) and problem.depth == 1:
        direct.filter_gradient(schedule, problem)
    else:
        products.filter_gradient(schedule, problem)
