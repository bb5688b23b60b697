"""Finishes sums on their way out of L1: activation(sum + bias + residual)."""

import math

import numba
import numpy as np

from ...activations.functions import gelu_of, gelu_tanh_of, silu_of
from ...runtime.jit import In, Out, helper, inlined
from ...vector.loops import over_vectors
from ...vector.simd import Vector, advance, load, maximum, minimum, store
from .microkernel import Epilogue

IDENTITY, _RELU, _RELU6, _HARDSWISH, _SILU, _GELU, _GELU_TANH = range(7)
ACTIVATION_CODES = {
    "identity": IDENTITY,
    "relu": _RELU,
    "relu6": _RELU6,
    "hardswish": _HARDSWISH,
    "silu": _SILU,
    "gelu": _GELU,
    "gelu_tanh": _GELU_TANH,
}
ABSENT = np.empty(0, np.float32)
"""Stands for a bias or a residual that is None."""


@numba.njit(inline="always")  # a helper cannot return a view
def advance_if_present(array: In, at: int) -> In:
    """`advance`, for an array that may be absent."""
    return advance(array, at if array.size else 0)


@inlined
def clamp_bounds(activation: int) -> tuple[np.float32, np.float32]:
    """The microkernel's clamp, which is all of relu and relu6. `activate` applies the others."""
    low = 0 if activation in (_RELU, _RELU6) else -math.inf
    return np.float32(low), np.float32(6 if activation == _RELU6 else math.inf)


@numba.njit(inline="always")
def identity_epilogue(addend: In, out: Out) -> Epilogue:
    """The epilogue that adds `addend`, with no bias and no activation."""
    return addend[:0], addend, np.float32(-math.inf), np.float32(math.inf), out


@inlined
def store_with_epilogue(
    pixel: int, channel: int, count: int, sums: Vector, epilogue: Epilogue
) -> None:
    """`pixel` is an offset into the residual and the output."""
    bias, residual, low, high, out = epilogue
    if bias.size:
        sums += load(bias, channel, count)
    if residual.size:
        sums += load(residual, pixel + channel, count)
    store(out, pixel + channel, count, minimum(maximum(sums, low), high))


@over_vectors
def _activate(at: int, count: int, _: None, activation: int, out: Out) -> None:
    x = load(out, at, count)
    if activation == _HARDSWISH:
        x = maximum(x, -3) * (minimum(maximum(x + 3, 0), 6) * (1 / 6))
    elif activation == _SILU:
        x = silu_of(x)
    elif activation == _GELU:
        x = gelu_of(x)
    else:
        x = gelu_tanh_of(x)
    store(out, at, count, x)


@helper
def _activate_rows(activation: int, out: Out, height: int, width: int, pitch: int) -> None:
    if width == pitch:
        height, width = 1, height * width
    for row in range(height):
        _activate(0, width, None, activation, advance(out, row * pitch))


@inlined
def activate(activation: int, out: Out, height: int, width: int, pitch: int) -> None:
    """In place, if it is no clamp."""
    if activation >= _HARDSWISH:
        _activate_rows(activation, out, height, width, pitch)
