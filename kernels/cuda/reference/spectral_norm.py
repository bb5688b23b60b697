import functools
from typing import Any

import cupy as cp

from placeops.registry import Array

from .common import in_float64, scaled_by_max_abs


def _iterate(weight: Array, u: Array, v: Array, dim: int, power_iters: int, eps: float) -> Any:
    """Returns weight / sigma, peak / sigma (0 if sigma is 0), the weight's peak, u and v."""
    weight, peak = scaled_by_max_abs(weight)
    matrix, u, v = cp.moveaxis(weight, dim, 0).reshape(u.size, v.size), u.ravel(), v.ravel()

    def normalized(product: Array, old: Array) -> Array:
        scaled, size = scaled_by_max_abs(product)
        norm = cp.sqrt((scaled * scaled).sum())
        return cp.where(norm == 0, old, scaled / (norm + eps / peak / size))

    for _ in range(power_iters):
        v = normalized(matrix.T @ u, v)
        u = normalized(matrix @ v, u)
    sigma = (u * (matrix @ v)).sum()
    inverse = cp.where(sigma == 0, 0, 1 / sigma)
    return weight * inverse, inverse, peak, u, v


@functools.partial(in_float64, handles_empty=True)
def spectral_norm(
    weight: Array, u: Array, v: Array, *, dim: int, power_iters: int, eps: float
) -> Any:
    if weight.size == 0:
        return weight, u, v
    out, _, _, u, v = _iterate(weight, u, v, dim, power_iters, eps)
    return out, u, v


@in_float64
def spectral_norm_grad(
    weight: Array, u: Array, v: Array, out_grad: Array, *, dim: int, power_iters: int, eps: float
) -> Array:
    out, inverse, peak, u, v = _iterate(weight, u, v, dim, power_iters, eps)
    outer = cp.moveaxis((u[:, None] * v).reshape(cp.moveaxis(weight, dim, 0).shape), 0, dim)
    return (out_grad - (out_grad * out).sum() * outer) * inverse / peak
