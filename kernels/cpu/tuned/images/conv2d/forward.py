"""conv2d with its channels last, by the quickest of three methods that suits the call."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from placeops.registry import Array, TensorMeta

from ...linalg.gemm.epilogue import ABSENT
from ...primitives.strided import stage_transpose
from ...runtime.memory import allocator
from . import depthwise, direct, winograd
from .problem import TO_FIRST, TO_LAST, ConvProblem


def _method(problem: ConvProblem) -> ModuleType:
    if depthwise.is_applicable(problem):
        return depthwise
    return winograd if winograd.is_applicable(problem) else direct


def stage_nhwc(
    problem: ConvProblem, activation: str = "identity"
) -> tuple[Callable[..., None], bool]:
    """A function of (input, filter, bias, residual, out), and whether that is recordable."""
    method = _method(problem)
    convolve = method.stage(problem, activation)

    def launch(x: Array, filter: Array, bias: Array, residual: Array, out: Array) -> None:
        terms = ABSENT if bias is None else bias, ABSENT if residual is None else residual
        convolve(x, filter, *terms, out)

    return launch, method is not winograd  # which declines some values


def stage_convolution(
    out: TensorMeta,
    input: TensorMeta,
    filter: TensorMeta,
    activation: str = "identity",
    **attrs: Any,
) -> tuple[Callable[..., None], bool]:
    """`stage_nhwc` for either data format."""
    problem = ConvProblem.of(input, filter, **attrs)
    convolve, is_recordable = stage_nhwc(problem, activation)
    if attrs["data_format"] == "NHWC":
        return convolve, is_recordable
    last = TensorMeta(tuple(out.shape[axis] for axis in TO_LAST), out.dtype)
    move_input, move_residual = (stage_transpose(each, TO_LAST).run for each in (input, out))
    new_last, move_back = allocator(last, last.dtype), stage_transpose(last, TO_FIRST).write
    assert move_back is not None

    def launch(x: Array, filter: Array, bias: Array, residual: Array, out: Array) -> None:
        found, residual = new_last(), None if residual is None else move_residual(residual)
        convolve(move_input(x), filter, bias, residual, found)
        move_back(found, out)

    return launch, is_recordable
