import numpy as np

from placeops.registry import Array, Context

from .common import formula, scaled_product, split_exponent


def _scaled_sum(*factors: Array, axis: int | None = None) -> tuple[Array, Array]:
    """The sum of a product, as numbers up to 1 and their common exponent."""
    terms, exponent = scaled_product(*factors)
    sums, own_exponent = split_exponent(terms.sum(axis))
    return sums, exponent + own_exponent


def _normalized_product(matrix: Array, vector: Array, old: Array, eps: float) -> Array:
    """p / (‖p‖ + eps) for p = matrix @ vector: `old` if p is zero, and NaN if it underflows."""
    plain, info = matrix @ vector, np.finfo(vector.dtype)
    in_range = np.sqrt(info.tiny) < np.abs(plain).max(initial=0) < np.inf
    product, exponent = split_exponent(plain) if in_range else _scaled_sum(matrix, vector, axis=1)
    if (norm := np.linalg.norm(product)) == 0:
        return old
    new = product / (norm + np.ldexp(eps, -exponent).astype(norm.dtype))
    return new * np.nan if np.abs(new).max() < info.tiny else new


def _iterate(
    weight: Array, u: Array, v: Array, dim: int, power_iters: int, eps: float
) -> tuple[Array, Array, Array, Array]:
    """Returns u, v, and sigma as a number near 1 times 2**exponent."""
    matrix = np.moveaxis(weight, dim, 0).reshape(u.size, v.size)
    u, v = u.flatten(), v.flatten()
    for _ in range(power_iters):
        v = _normalized_product(matrix.T, u, v, eps)
        u = _normalized_product(matrix, v, u, eps)
    # What underflows in matrix @ v is magnified by u.
    plain, least = u @ (matrix @ v), np.sqrt(np.finfo(u.dtype).tiny) * np.abs(u).max(initial=1)
    in_range = least < abs(plain) < np.inf
    return u, v, *(split_exponent(plain) if in_range else _scaled_sum(u[:, None], matrix, v))


@formula
def spectral_norm(
    ctx: Context, weight: Array, u: Array, v: Array, *, dim: int, power_iters: int, eps: float
) -> tuple[Array, Array, Array]:
    u, v, sigma, exponent = _iterate(weight, u, v, dim, power_iters, eps)
    return np.zeros_like(weight) if sigma == 0 else np.ldexp(weight, -exponent) / sigma, u, v


@formula
def spectral_norm_grad(
    ctx: Context,
    weight: Array,
    u: Array,
    v: Array,
    out_grad: Array,
    *,
    dim: int,
    power_iters: int,
    eps: float,
) -> Array:
    u, v, sigma, exponent = _iterate(weight, u, v, dim, power_iters, eps)
    if sigma == 0:  # perhaps only because a float16 u_out or v_out was rounded to 0
        is_lost = ctx.outputs.dtype == "float16" and not (u.any() and v.any())
        return np.full_like(weight, np.nan if is_lost else 0)
    # out and u vᵀ can each be out of range where their product is not.
    overlap, overlap_exponent = _scaled_sum(out_grad, weight)
    outer, outer_exponent = scaled_product(overlap / sigma, u[:, None], v)
    outer = np.moveaxis(outer.reshape(np.moveaxis(weight, dim, 0).shape), 0, dim)
    projected = np.ldexp(outer, outer_exponent + overlap_exponent - 2 * exponent)
    return (np.ldexp(out_grad, -exponent) - projected) / sigma
