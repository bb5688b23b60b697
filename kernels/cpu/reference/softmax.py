import numpy as np

from placeops.registry import Array, Context

from .common import formula


def _sum(terms: Array, axis: int) -> Array:
    # In float64, since NumPy adds one by one along any axis but the last.
    return terms.sum(axis, np.float64, keepdims=True).astype(terms.dtype)


@formula
def softmax(ctx: Context, x: Array, *, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / _sum(powers, axis)


@formula
def softmax_grad(ctx: Context, out: Array, out_grad: Array, *, axis: int) -> Array:
    return out * (out_grad - _sum(out_grad * out, axis))
