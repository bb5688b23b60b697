import numpy as np

from placeops.registry import Array, Context

from .common import formula, split_exponent


def _normalized_product(
    matrix: Array, exponent: Array, vector: Array, old: Array, eps: float
) -> Array:
    """p / (‖p‖ + eps) for p = 2**exponent * matrix @ vector, or `old` if p is zero."""
    vector, vector_exponent = split_exponent(vector)
    product, product_exponent = split_exponent(matrix @ vector)
    norm = np.linalg.norm(product)
    scaled_eps = np.ldexp(eps, -(exponent + vector_exponent + product_exponent))
    return old if norm == 0 else product / (norm + scaled_eps.astype(norm.dtype))


def _iterate(
    weight: Array, u: Array, v: Array, dim: int, power_iters: int, eps: float
) -> tuple[Array, Array, Array, Array]:
    """Returns u, v, and sigma as a number near 1 times 2**exponent."""
    weight, exponent = split_exponent(weight)
    matrix = np.moveaxis(weight, dim, 0).reshape(u.size, v.size)
    u, v = u.flatten(), v.flatten()
    for _ in range(power_iters):
        v = _normalized_product(matrix.T, exponent, u, v, eps)
        u = _normalized_product(matrix, exponent, v, u, eps)
    (left, left_exponent), (right, right_exponent) = split_exponent(u), split_exponent(v)
    sigma, own_exponent = np.frexp(left @ (matrix @ right))
    return u, v, 2 * sigma, exponent + left_exponent + right_exponent + own_exponent - 1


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
    if sigma == 0:
        return np.zeros_like(weight)
    # out and u vᵀ can each be out of range where their product is not.
    (u, u_exponent), (v, v_exponent) = split_exponent(u), split_exponent(v)
    projection = np.sum(out_grad * np.ldexp(weight, u_exponent + v_exponent - exponent)) / sigma
    outer = np.moveaxis(np.outer(u, v).reshape(np.moveaxis(weight, dim, 0).shape), 0, dim)
    return np.ldexp((out_grad - projection * outer) / sigma, -exponent)
