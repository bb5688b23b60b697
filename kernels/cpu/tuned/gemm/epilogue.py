"""Finishes sums on their way out of the first cache: activation(sum + bias + residual)."""

import math
from typing import TypeAlias

import numba
import numpy as np

from placeops.opdefs.epiloguekit import ACTIVATIONS

from ..activations import gelu_of, gelu_tanh_of, silu_of
from ..jit import In, Out, helper, inlined
from ..loops import over_vectors
from ..simd import Vector, load, maximum, minimum, skip, store

IDENTITY, _RELU, _RELU6, _HARDSWISH, _SILU, _GELU, _ = range(len(ACTIVATIONS))
ABSENT = np.empty(0, np.float32)
"""Stands for a bias or a residual that is None."""

Bounds: TypeAlias = tuple[np.float32, np.float32]


@numba.njit(inline="always")  # a helper cannot return a view
def part(array: In, at: int) -> In:
    """`skip`, for an array that may be absent."""
    return skip(array, at if array.size else 0)


@inlined
def bounds_of(activation: int) -> Bounds:
    """relu and relu6 are clamps, and the other activations come after one that does nothing."""
    low = 0 if activation in (_RELU, _RELU6) else -math.inf
    return np.float32(low), np.float32(6 if activation == _RELU6 else math.inf)


@inlined
def store_sum(
    at: int, count: int, sums: Vector, bias: In, residual: In, bounds: Bounds, out: Out
) -> None:
    if bias.size:
        sums += load(bias, at, count)
    if residual.size:
        sums += load(residual, at, count)
    store(out, at, count, minimum(maximum(sums, bounds[0]), bounds[1]))


@over_vectors
def _store_sums(
    at: int, count: int, _: None, sums: In, bias: In, residual: In, bounds: Bounds, out: Out
) -> None:
    store_sum(at, count, load(sums, at, count), bias, residual, bounds, out)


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
def activate(activation: int, out: Out, height: int, width: int, pitch: int) -> None:
    """In place, if it is no clamp."""
    if activation >= _HARDSWISH:
        for row in range(height):
            _activate(0, width, None, activation, skip(out, row * pitch))


@helper
def finish(
    height: int,
    width: int,
    sums: In,
    stride: int,
    bias: In,
    residual: In,
    activation: int,
    out: Out,
    pitch: int,
) -> None:
    """Rows of `sums` are `stride` apart, and those of `residual` and `out` are `pitch` apart."""
    bounds = bounds_of(activation)
    for row in range(height):
        own, target = part(residual, row * pitch), skip(out, row * pitch)
        _store_sums(0, width, None, skip(sums, row * stride), bias, own, bounds, target)
    if activation >= _HARDSWISH:
        activate(activation, out, height, width, pitch)
