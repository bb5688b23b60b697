"""Precision and range, handled once so that each kernel is left with its formula."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.kernels.common import require_room_to_widen
from placeops.registry import Array, Context, compute_dtype


def formula(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Compute 16-bit input in float32, round each output once, and let NaN pass without warning."""

    @functools.wraps(kernel)
    def run(ctx: Context, /, *inputs: Array, **attrs: Any) -> Any:
        outputs = ctx.outputs if isinstance(ctx.outputs, tuple) else (ctx.outputs,)
        require_room_to_widen(*inputs, *outputs)
        wide = [x if x is None else x.astype(compute_dtype(x.dtype), copy=False) for x in inputs]
        with np.errstate(all="ignore"):
            result = kernel(ctx, *wide, **attrs)
            if not isinstance(ctx.outputs, tuple):
                return _as_declared(result, ctx.outputs)
            return tuple(map(_as_declared, result, ctx.outputs))

    return run


def _as_declared(value: Array, meta: Any) -> Array:
    return meta and np.asarray(value, meta.dtype, order="C").reshape(meta.shape)


def split_exponent(values: Array, axis: int | None = None) -> tuple[Array, Array]:
    """values = scaled * 2**exponent exactly, with the peak of `scaled` along `axis` near 1.

    Squares and sums of the scaled values can neither overflow nor vanish.
    """
    _, exponent = np.frexp(np.abs(values).max(axis, keepdims=axis is not None, initial=0))
    return np.ldexp(values, -exponent), exponent


def row_mean(values: Array) -> Array:
    """The mean over the last axis, which is 0 if that is empty."""
    return values.sum(-1, keepdims=True) / max(values.shape[-1], 1)


def centre(rows: Array, rough_mean: Array) -> Array:
    """rows - mean. At a large offset the rounding of the mean itself matters, so centre twice."""
    deviations = rows - rough_mean
    return deviations - row_mean(deviations)


def mean_square(rows: Array) -> Array:
    """In float64, which holds the square of any float32."""
    scaled, exponent = split_exponent(rows, -1)
    return np.ldexp(row_mean(scaled * scaled).astype(np.float64), 2 * exponent)


def std_of(variance: Array, epsilon: float, like: Array) -> Array:
    """sqrt(variance + epsilon), where the sum may lie outside the range of `like`."""
    return np.sqrt(variance.astype(np.float64) + epsilon).astype(like.dtype)


def shifted_mean(rows: Array) -> Array:
    """The mean of each row, exact for a constant one however large."""
    first = rows[..., :1] if rows.shape[-1] else 0
    rough = first + row_mean(rows - first)
    return rough + row_mean(rows - rough)


def column_sums(matrix: Array) -> Array:
    # NumPy sums pairwise only along contiguous memory.
    return np.ascontiguousarray(matrix.T).sum(1)
