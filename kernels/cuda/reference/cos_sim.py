from typing import Any

import cupy as cp

from placeops.registry import Array

from .common import in_float64, scaled_product


def _unit_rows(x: Array) -> tuple[Array, Array, Array]:
    """Returns the unit rows, and 1 / norm as a factor and an exponent. A zero row stays zero."""
    rows, exponent = scaled_product(x.reshape(len(x), -1), axis=1)
    norm = cp.sqrt((rows * rows).sum(1, keepdims=True))
    inverse = cp.where(norm == 0, 0, 1 / norm)
    return rows * inverse, inverse, -exponent


@in_float64
def cos_sim(x: Array, y: Array) -> Array:
    cosine = (_unit_rows(x)[0] * _unit_rows(y)[0]).sum(1)
    return cp.where(cp.abs(cosine) > 1, cp.sign(cosine), cosine)


@in_float64
def cos_sim_grad(x: Array, y: Array, out: Array, out_grad: Array) -> Any:
    (x, x_inverse, x_exponent), (y, y_inverse, y_exponent) = _unit_rows(x), _unit_rows(y)
    cosine, (out_grad, exponent) = (x * y).sum(1, keepdims=True), cp.frexp(out_grad)
    x_grad = cp.ldexp(out_grad * (y - cosine * x) * x_inverse, exponent + x_exponent)
    y_grad = cp.ldexp(out_grad * (x - cosine * y) * y_inverse, exponent + y_exponent)
    return x_grad, y_grad if len(y) == len(x) else y_grad.sum(0)
