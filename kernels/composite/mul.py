from typing import Any

from placeops.opdefs.rowkit import matrix_shape
from placeops.registry import Context

from .term import Term, composite


def _matrix(x: Term, split: int) -> Term:
    return x.reshape(*matrix_shape(x, split))


@composite("matmul")
def mul(ctx: Context, x: Term, y: Term, *, x_num_col_dims: int, y_num_col_dims: int) -> Term:
    return _matrix(x, x_num_col_dims).matmul(_matrix(y, y_num_col_dims))


@composite("matmul")
def mul_grad(
    ctx: Context, x: Term, y: Term, out_grad: Term, *, x_num_col_dims: int, y_num_col_dims: int
) -> Any:
    out_grad = _matrix(out_grad, x_num_col_dims)
    return (
        ctx.outputs.x_grad and out_grad.matmul(_matrix(y, y_num_col_dims), transpose_y=True),
        ctx.outputs.y_grad and _matrix(x, x_num_col_dims).matmul(out_grad, transpose_x=True),
    )
