import functools
from typing import Any

import cupy as cp
import numpy as np

from placeops.registry import Array, Context

from .common import in_float64, scaled_product


def _scaled_sum(*factors: Array, axis: int | None = None) -> tuple[Array, Array]:
    """Returns the sum of a product as numbers up to 1, and their common exponent."""
    terms, exponent = scaled_product(*factors)
    sums, own_exponent = scaled_product(terms.sum(axis))
    return sums, exponent + own_exponent


def _iterate(weight: Array, u: Array, v: Array, dim: int, power_iters: int, eps: float) -> Any:
    """Returns u, v, and 1 / sigma as a factor and an exponent. The factor is 0 if sigma is."""
    matrix, u, v = cp.moveaxis(weight, dim, 0).reshape(u.size, v.size), u.ravel(), v.ravel()

    def normalized(matrix: Array, vector: Array, old: Array) -> Array:
        product, exponent = _scaled_sum(matrix, vector, axis=1)
        norm = cp.sqrt((product * product).sum())
        new = product / (norm + cp.ldexp(cp.full_like(norm, eps), -exponent))
        return cp.where(norm == 0, old, cp.where(abs(new).max() < np.finfo("f8").tiny, np.nan, new))

    for _ in range(power_iters):
        v = normalized(matrix.T, u, v)
        u = normalized(matrix, v, u)
    sigma, exponent = _scaled_sum(u[:, None], matrix, v)
    return u, v, cp.where(sigma == 0, 0, 1 / sigma), cp.where(sigma == 0, 0, -exponent)


@functools.partial(in_float64, handles_empty=True)
def spectral_norm(
    weight: Array, u: Array, v: Array, *, dim: int, power_iters: int, eps: float
) -> Any:
    if weight.size == 0:
        return weight, u, v
    u, v, inverse, exponent = _iterate(weight, u, v, dim, power_iters, eps)
    return cp.ldexp(weight, exponent) * inverse, u, v


def spectral_norm_grad(ctx: Context, *inputs: Array, **attrs: Any) -> Array:
    return _gradient(ctx, *inputs, is_float16=ctx.outputs.dtype == "float16", **attrs)


@in_float64
def _gradient(
    weight: Array, u: Array, v: Array, out_grad: Array, *, is_float16: bool, dim: int, **attrs: Any
) -> Array:
    u, v, inverse, exponent = _iterate(weight, u, v, dim, **attrs)
    if is_float16:  # u_out or v_out may have been rounded to 0
        inverse = cp.where(abs(u).max() * abs(v).max() == 0, np.nan, inverse)
    overlap, overlap_exponent = _scaled_sum(out_grad, weight)
    outer, outer_exponent = scaled_product(overlap * inverse, u[:, None], v)
    outer = cp.moveaxis(outer.reshape(cp.moveaxis(weight, dim, 0).shape), 0, dim)
    projected = cp.ldexp(outer, outer_exponent + overlap_exponent + 2 * exponent)
    return (cp.ldexp(out_grad, exponent) - projected) * inverse
