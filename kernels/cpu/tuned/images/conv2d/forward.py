"""conv2d with its channels last, by the quickest of three methods that suits the call."""

from collections.abc import Callable
from typing import Any

from placeops.registry import Array, TensorMeta

from ...linalg.gemm.epilogue import ABSENT
from ...primitives.strided import stage_transpose
from ...runtime.memory import allocator
from . import depthwise, direct, winograd
from .problem import TO_FIRST, TO_LAST, ConvProblem


def stage_nhwc(problem: ConvProblem, activation: str = "identity") -> Callable[..., None]:
    general, attempt = direct.stage(problem, activation), None
    if depthwise.is_applicable(problem):
        attempt = depthwise.stage(problem, activation)
    elif winograd.is_applicable(problem):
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
    activation: str = "identity",
    **attrs: Any,
) -> Callable[..., None]:
    """A function of (input, filter, bias, residual, out)."""
    problem = ConvProblem.of(input, filter, **attrs)
    convolve = stage_nhwc(problem, activation)
    if attrs["data_format"] == "NHWC":
        return convolve
    last = TensorMeta(tuple(out.shape[axis] for axis in TO_LAST), out.dtype)
    move_input, move_residual = (stage_transpose(each, TO_LAST) for each in (input, out))
    new_last, move_back = allocator(last, last.dtype), vars(stage_transpose(last, TO_FIRST))["into"]

    def launch(x: Array, filter: Array, bias: Array, residual: Array, out: Array) -> None:
        found, residual = new_last(), None if residual is None else move_residual(residual)
        convolve(move_input(x), filter, bias, residual, found)
        move_back(found, out)

    return launch
