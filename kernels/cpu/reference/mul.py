from placeops.opdefs.common.rows import matrix_shape
from placeops.registry import Array, Context

from .common import formula


def _matrix(tensor: Array, split: int) -> Array:
    return tensor.reshape(matrix_shape(tensor, split))


@formula
def mul(ctx: Context, x: Array, y: Array, *, x_num_col_dims: int, y_num_col_dims: int) -> Array:
    return _matrix(x, x_num_col_dims) @ _matrix(y, y_num_col_dims)


@formula
def mul_grad(
    ctx: Context, x: Array, y: Array, out_grad: Array, *, x_num_col_dims: int, y_num_col_dims: int
) -> tuple[Array, Array]:
    out_grad = _matrix(out_grad, x_num_col_dims)
    x_grad = out_grad @ _matrix(y, y_num_col_dims).T if ctx.outputs.x_grad else None
    y_grad = _matrix(x, x_num_col_dims).T @ out_grad if ctx.outputs.y_grad else None
    return x_grad, y_grad
