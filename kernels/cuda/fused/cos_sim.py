from placeops.opdefs.common.rows import matrix_shape
from placeops.registry import compute_dtype

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule, vector_width
from .rowwise.passes import over_rows, over_rows_and_columns
from .rowwise.tiling import KernelSet


def _kernels(name: str, x: Buffer, y: Buffer, column_sums: int = 0) -> KernelSet:
    width = vector_width(x.dtype, matrix_shape(x, 1)[1], x, y)
    return KernelSet.of(name, x.dtype, width, inputs=2, state=5, column_sums=column_sums)


@Scheduled
def cos_sim(schedule: Schedule, x: Buffer, y: Buffer) -> None:
    if x.size == 0:
        schedule.zero(*schedule.outputs)
        return
    fields = {"x": x, "y": y, "out": schedule.outputs[0], "broadcast": y.shape != x.shape}
    rows, length = matrix_shape(x, 1)
    over_rows(schedule, _kernels("cos_sim", x, y), rows, length, **fields)


@Scheduled
def cos_sim_grad(schedule: Schedule, x: Buffer, y: Buffer, out: Buffer, out_grad: Buffer) -> None:
    if x.size == 0:
        schedule.zero(*schedule.outputs)
        return
    (x_grad, y_grad), (rows, length) = schedule.outputs, matrix_shape(x, 1)
    broadcast = y.shape != x.shape
    fields = {"x": x, "y": y, "out_grad": out_grad, "x_grad": x_grad, "broadcast": broadcast}
    if broadcast and y_grad:
        kernels, real = _kernels("cos_sim_broadcast_grad", x, y, 1), compute_dtype(x.dtype)
        over_rows_and_columns(
            schedule, kernels, rows, length, [y_grad], real, y_grad=None, **fields
        )
    else:
        kernels = _kernels("cos_sim_grad", x, y)
        over_rows(schedule, kernels, rows, length, y_grad=y_grad, sums=None, **fields)
