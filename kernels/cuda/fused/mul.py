from dataclasses import replace

from placeops.opdefs.common.rows import matrix_shape

from ..primitives.blas import gemm
from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule


def _flattened(x: Buffer, row_axes: int) -> Buffer:
    return replace(x, shape=matrix_shape(x, row_axes))


@Scheduled
def mul(
    schedule: Schedule, x: Buffer, y: Buffer, *, x_num_col_dims: int, y_num_col_dims: int
) -> None:
    out = _flattened(schedule.outputs[0], x_num_col_dims)
    gemm(schedule, _flattened(x, x_num_col_dims), _flattened(y, y_num_col_dims), out)


@Scheduled
def mul_grad(
    schedule: Schedule,
    x: Buffer,
    y: Buffer,
    out_grad: Buffer,
    *,
    x_num_col_dims: int,
    y_num_col_dims: int,
) -> None:
    x_grad, y_grad = schedule.outputs
    x, y = _flattened(x, x_num_col_dims), _flattened(y, y_num_col_dims)
    out_grad = _flattened(out_grad, x_num_col_dims)
    if x_grad:
        gemm(schedule, out_grad, y, replace(x_grad, shape=x.shape), op_b="C")
    if y_grad:
        gemm(schedule, x, out_grad, replace(y_grad, shape=y.shape), op_a="C")
