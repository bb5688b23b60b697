"""Launches elementwise.cuh, and lists the primitives that are one expression on it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from placeops.kernels.common import Axis, broadcast_strides, ceil_div, coalesce
from placeops.registry import as_dtype

from ..offsets import MAX_RANK, offset_calculator
from ..schedule import VECTOR_BYTES, Buffer, Schedule
from ..sources import Source

EXPRESSIONS = {
    "add": "wrapping(x) + wrapping(y)",
    "subtract": "wrapping(x) - wrapping(y)",
    "multiply": "wrapping(x) * wrapping(y)",
    "divide": "x / y",
    "div_no_nan": "y == 0 ? 0 : x / y",
    "floor_divide": "divmod(x, y).quotient",
    "remainder": "divmod(x, y).remainder",
    "pow": "power(x, y)",
    "maximum": "maximum(x, y)",
    "minimum": "minimum(x, y)",
    "equal": "x == y",
    "less": "x < y",
    "abs": "absolute(x)",
    "floor": "floor(x)",
    "sqrt": "sqrt(x)",
    "exp": "exp(x)",
    "log": "log(x)",
    "sin": "sine(x)",
    "cos": "cosine(x)",
    "erf": "erf(x)",
    "tanh": "tanh(x)",
    "conj": "conjugate(x)",
    "real": "x.re",
    "where": "x ? y : z",
    "cast": "convert<Out>(x)",
}
"""Each primitive as a CUDA C++ expression of its inputs x, y and z.

A float of 8 or 16 bits has been widened. The other inputs have the type in which they are stored.
"""

_THREADS, _VECTORS_PER_THREAD = 256, 2
_OF_SIZE = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64", 16: "complex128"}


def as_bits(buffer: Buffer) -> Buffer:
    """Views a buffer as raw bits, so that a kernel that only moves them compiles once per size."""
    return replace(buffer, dtype=as_dtype(_OF_SIZE[buffer.dtype.itemsize]))


def elementwise(
    schedule: Schedule,
    expression: str,
    inputs: Sequence[Buffer],
    out: Buffer,
    *,
    strides: Sequence[Sequence[int]] = (),
    x_start: int = 0,
    file: str = "primitives/elementwise.cu",
) -> None:
    """Queue out = expression(x, y, z), for one to three inputs of any dtypes.

    They broadcast, unless `strides` gives each one's step along every axis of out; x is read from
    its element `x_start`. Another `file` defines the functions that the expression calls, and then
    includes elementwise.cuh.
    """
    if out.size == 0:
        return
    strides = strides or [broadcast_strides(each.shape, out.shape) for each in inputs]
    axes = coalesce(out.shape, *strides)
    width = VECTOR_BYTES // max(each.dtype.itemsize for each in (*inputs, out))
    source = Source.of(
        file,
        **{name: inputs[min(n, len(inputs) - 1)].dtype for n, name in enumerate("XYZ")},
        Out=out.dtype,
        EXPRESSION=expression,
        OPERANDS=len(inputs),
        V=width,
        VECTORS_PER_THREAD=_VECTORS_PER_THREAD,
        MAX_RANK=MAX_RANK,
    )
    aligned = [each.alignment >= width * each.dtype.itemsize for each in inputs]
    aligned[0] &= x_start % width == 0
    is_dense = [fits and _is_row_major(axes, n) for n, fits in enumerate(aligned)]
    fields: dict[str, Any] = dict.fromkeys("xyz") | dict(zip("xyz", inputs, strict=False))
    fields["x_start"] = x_start
    if not all(is_dense):
        fields |= {"is_dense": is_dense, "offsets": offset_calculator(axes)}

    if all(is_dense):
        kernel, per_thread = "elementwise_contiguous", width * _VECTORS_PER_THREAD
    elif _rows_are_vectors(axes, aligned, width):
        kernel, per_thread = "elementwise_broadcast", width * _VECTORS_PER_THREAD
    elif axes[0].size >= width:
        kernel, per_thread = "elementwise_unaligned", width
    else:
        kernel, per_thread = "elementwise_scalar", _VECTORS_PER_THREAD
    blocks = ceil_div(out.size, _THREADS * per_thread)
    schedule.launch(source, kernel, blocks, _THREADS, out=out, size=out.size, **fields)


def strided_copy(
    schedule: Schedule, x: Buffer, out: Buffer, strides: Sequence[int], start: int = 0
) -> None:
    """Queue a copy of the view of x that has out's shape and these strides, in elements."""
    elementwise(schedule, "x", [as_bits(x)], as_bits(out), strides=[strides], x_start=start)


def _is_row_major(axes: Sequence[Axis], operand: int) -> bool:
    expected = 1
    for size, strides in axes:
        if size > 1 and strides[operand] != expected:
            return False
        expected *= size
    return True


def _rows_are_vectors(axes: Sequence[Axis], aligned: Sequence[bool], width: int) -> bool:
    """Is each vector of the output an aligned vector, or one element, of every input?"""
    (length, steps), *outer = axes
    return (not outer or length % width == 0) and all(
        step == 0 or (step == 1 and fits and all(axis.strides[n] % width == 0 for axis in outer))
        for n, (step, fits) in enumerate(zip(steps, aligned, strict=True))
    )
