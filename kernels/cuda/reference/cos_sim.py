from typing import Any

import cupy as cp

from placeops.registry import Array

from .common import in_float64, scaled_by_max_abs


def _unit_rows(x: Array) -> tuple[Array, Array, Array]:
    """Returns the unit rows, and each row's peak / norm and peak. A zero row stays zero."""
    rows, peak = scaled_by_max_abs(x.reshape(len(x), -1), 1)
    norm = cp.sqrt((rows * rows).sum(1, keepdims=True))
    inverse = cp.where(norm == 0, 0, 1 / norm)
    return rows * inverse, inverse, peak


@in_float64
def cos_sim(x: Array, y: Array) -> Array:
    cosine = (_unit_rows(x)[0] * _unit_rows(y)[0]).sum(1)
    return cp.where(cp.abs(cosine) > 1, cp.sign(cosine), cosine)


@in_float64
def cos_sim_grad(x: Array, y: Array, out: Array, out_grad: Array) -> Any:
    (x, x_inverse, x_peak), (y, y_inverse, y_peak) = _unit_rows(x), _unit_rows(y)
    cosine = (x * y).sum(1, keepdims=True)
    y_terms = out_grad * (x - cosine * y)
    y_terms = y_terms if len(y) == len(x) else y_terms.sum(0)
    return out_grad * (y - cosine * x) * x_inverse / x_peak, y_terms * y_inverse / y_peak
