"""conv2d with its channels last, by the quickest of three methods that suits the call."""

from collections.abc import Callable
from typing import Any

from placeops.opdefs.windowkit import nchw, windows_of
from placeops.registry import Array, TensorMeta

from ..gemm.epilogue import ABSENT
from ..gemm.widening import in_float32
from ..memory import allocator
from ..primitives.strided import stage_transpose
from . import depthwise, direct, winograd
from .problem import Problem

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def _stage_nhwc(problem: Problem, activation: str) -> Callable[..., None]:
    _, channels, filters, groups, h, w = problem
    general, attempt = direct.stage(problem, activation), None
    if 1 < channels == filters == groups and h.kernel * w.kernel <= depthwise.MOST_TAPS:
        attempt = depthwise.stage(problem, activation)
    elif winograd.suits(problem):
        attempt = winograd.stage(problem, activation)

    def launch(x: Array, filter: Array, bias: Array, residual: Array, out: Array) -> None:
        terms = ABSENT if bias is None else bias, ABSENT if residual is None else residual
        if not (attempt and attempt(x, filter, *terms, out)):
            general(x, filter, *terms, out)

    return launch


def stage_convolution(
    out: TensorMeta,
    input: TensorMeta,
    filter: TensorMeta,
    *,
    groups: int,
    data_format: str,
    activation: str = "identity",
    **window: Any,
) -> Callable[..., None]:
    """A function of (input, filter, bias, residual, out)."""
    batch, channels, *sizes = nchw(input.shape, data_format)
    windows = windows_of(tuple(sizes), filter.shape[2:], **window)
    convolve = _stage_nhwc(Problem(batch, channels, filter.shape[0], groups, *windows), activation)
    if data_format == "NHWC":
        return convolve
    last = TensorMeta(tuple(out.shape[axis] for axis in _TO_LAST), out.dtype)
    move_input, move_residual = (stage_transpose(each, _TO_LAST) for each in (input, out))
    new_last, move_back = (
        allocator(last, last.dtype),
        vars(stage_transpose(last, _TO_FIRST))["into"],
    )

    def launch(x: Array, filter: Array, bias: Array, residual: Array, out: Array) -> None:
        found, residual = new_last(), None if residual is None else move_residual(residual)
        convolve(move_input(x), filter, bias, residual, found)
        move_back(found, out)

    return launch


@in_float32
def conv2d(out: TensorMeta, *inputs: TensorMeta, **attrs: Any) -> Callable[..., None]:
    convolve = stage_convolution(out, *inputs, **attrs)
    return lambda input, filter, out: convolve(input, filter, None, None, out)
