from typing import Any

from placeops.opdefs.common.rows import matrix_shape
from placeops.program import Tensor


def _matrix(x: Tensor, split: int) -> Tensor:
    return x.reshape(*matrix_shape(x, split))


def mul(ctx: Any, x: Tensor, y: Tensor, *, x_num_col_dims: int, y_num_col_dims: int) -> Tensor:
    return _matrix(x, x_num_col_dims).matmul(_matrix(y, y_num_col_dims))


def mul_grad(
    ctx: Any, x: Tensor, y: Tensor, out_grad: Tensor, *, x_num_col_dims: int, y_num_col_dims: int
) -> Any:
    out_grad = _matrix(out_grad, x_num_col_dims)
    return (
        out_grad.matmul(_matrix(y, y_num_col_dims), transpose_y=True),
        _matrix(x, x_num_col_dims).matmul(out_grad, transpose_x=True),
    )
