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


def scaled_product(*factors: Array, axis: Any = None) -> tuple[Array, Array]:
    """The elementwise product in the form of `split_exponent`, even if it is out of range."""
    mantissas, exponents = zip(*map(np.frexp, factors), strict=True)
    product, own = functools.reduce(np.multiply, mantissas), functools.reduce(np.add, exponents)
    exponent = own.max(axis, keepdims=axis is not None, where=product != 0, initial=-(2**16))
    return np.ldexp(product, own - exponent), exponent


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


def std_of(variance: Array, epsilon: Array | float, like: Array) -> Array:
    """sqrt(variance + epsilon), where the sum may lie outside the range of `like`."""
    return np.sqrt(variance.astype(np.float64) + epsilon).astype(like.dtype)


def row_std(deviations: Array, variance: Array, epsilon: Array | float) -> Array:
    """`std_of`, but from the deviations where the variance's dtype cannot hold what is needed.

    It is NaN below the normal range, where the mean's own rounding spoils the deviations.
    """
    std, total = std_of(variance, epsilon, deviations), variance.astype(np.float64) + epsilon
    if (lost := (total < np.finfo(variance.dtype).tiny) | np.isinf(total)).any():
        scaled, exponent = split_exponent(deviations, -1)
        spread = np.ldexp(np.sqrt(row_mean(scaled * scaled)), exponent)
        std = np.where(lost, np.hypot(spread, np.sqrt(epsilon).astype(spread.dtype)), std)
    return np.where(std < np.finfo(std.dtype).tiny, np.nan, std)


def shifted_mean(rows: Array) -> Array:
    """The mean of each row, exact for a constant one however large."""
    first = rows[..., :1] if rows.shape[-1] else 0
    rough = first + row_mean(rows - first)
    return rough + row_mean(rows - rough)


def moments(rows: Array, epsilon: Array | float, *, may_shrink: bool = True) -> tuple[Array, ...]:
    """Each row's deviations and std, both times one power of two, and its mean and variance."""
    mean = shifted_mean(rows)
    variance = mean_square(deviations := centre(rows, mean))
    if not may_shrink or (fits := np.isfinite(variance)).all():
        return deviations, row_std(deviations, variance, epsilon), mean, variance
    shrink = np.where(fits, 1, 2.0**-64)
    shrunk = rows * shrink.astype(rows.dtype)
    deviations, std, mean, variance = moments(shrunk, epsilon * shrink**2, may_shrink=False)
    return deviations, std, mean / shrink, variance / shrink**2


def column_sums(matrix: Array) -> Array:
    # NumPy sums pairwise only along contiguous memory.
    return np.ascontiguousarray(matrix.T).sum(1)
