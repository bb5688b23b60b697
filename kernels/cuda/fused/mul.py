import math
from dataclasses import replace

from ..primitives.blas import gemm
from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule


def _matrix(x: Buffer, row_axes: int) -> Buffer:
    return replace(x, shape=(math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:])))


@Scheduled
def mul(
    schedule: Schedule, x: Buffer, y: Buffer, *, x_num_col_dims: int, y_num_col_dims: int
) -> None:
    out = _matrix(schedule.outputs[0], x_num_col_dims)
    gemm(schedule, _matrix(x, x_num_col_dims), _matrix(y, y_num_col_dims), out)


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
    x, y = _matrix(x, x_num_col_dims), _matrix(y, y_num_col_dims)
    out_grad = _matrix(out_grad, x_num_col_dims)
    if x_grad:
        gemm(schedule, out_grad, y, replace(x_grad, shape=x.shape), op_b="C")
    if y_grad:
        gemm(schedule, x, out_grad, replace(y_grad, shape=y.shape), op_a="C")
