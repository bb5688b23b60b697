from typing import Any

from placeops.opdefs.common.rows import matrix_shape
from placeops.registry import Array

from .common import in_float64


def _flattened(x: Array, split: int) -> Array:
    return x.reshape(matrix_shape(x, split))


@in_float64
def mul(x: Array, y: Array, *, x_num_col_dims: int, y_num_col_dims: int) -> Array:
    return _flattened(x, x_num_col_dims) @ _flattened(y, y_num_col_dims)


@in_float64
def mul_grad(
    x: Array, y: Array, out_grad: Array, *, x_num_col_dims: int, y_num_col_dims: int
) -> Any:
    x, out_grad = _flattened(x, x_num_col_dims), _flattened(out_grad, x_num_col_dims)
    return out_grad @ _flattened(y, y_num_col_dims).T, x.T @ out_grad
