import math

import numpy as np

from placeops.registry import Array, Context

from .common import column_sums, formula, split_exponent


def _unit_rows(tensor: Array) -> tuple[Array, Array, Array]:
    """Each row over its norm, and 1 / norm as a factor and an exponent. A zero row gives zeros."""
    rows, exponent = split_exponent(tensor.reshape(len(tensor), math.prod(tensor.shape[1:])), -1)
    norm = np.sqrt((rows * rows).sum(-1, keepdims=True))
    inverse = np.where(norm == 0, 0, 1 / norm)
    return rows * inverse, inverse, -exponent


@formula
def cos_sim(ctx: Context, x: Array, y: Array) -> Array:
    return np.clip((_unit_rows(x)[0] * _unit_rows(y)[0]).sum(-1), -1, 1)


@formula
def cos_sim_grad(
    ctx: Context, x: Array, y: Array, out: Array, out_grad: Array
) -> tuple[Array, Array]:
    x, x_inverse, x_exponent = _unit_rows(x)
    y, y_inverse, y_exponent = _unit_rows(y)
    cosine = (x * y).sum(-1, keepdims=True)  # a 16-bit `out` is too coarse to use
    out_grad, exponent = np.frexp(out_grad)
    x_grad = np.ldexp(out_grad * (y - cosine * x) * x_inverse, exponent + x_exponent)
    y_grad = np.ldexp(out_grad * (x - cosine * y) * y_inverse, exponent + y_exponent)
    return x_grad, y_grad if len(y) == len(x) else column_sums(y_grad)
