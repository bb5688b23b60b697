from placeops.opdefs.common.rows import matrix_shape

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule, vector_width
from .rowwise.norms import norm_scalars, row_norm_grad
from .rowwise.passes import over_rows
from .rowwise.tiling import KernelSet


@Scheduled
def rms_norm(
    schedule: Schedule, x: Buffer, scale: Buffer | None, *, epsilon: float, begin_norm_axis: int
) -> None:
    y, inv_rms = schedule.outputs
    rows, length = matrix_shape(x, begin_norm_axis)
    if rows == 0:  # a row of no elements still has its inv_rms
        return
    width = vector_width(x.dtype, length, x, scale)
    kernels = KernelSet.of("rms_norm", x.dtype, width, inputs=1, state=2, Scale=(scale or x).dtype)
    buffers = {"x": x, "scale": scale, "y": y, "inv_rms": inv_rms}
    over_rows(schedule, kernels, rows, length, **buffers, **norm_scalars(length, epsilon))


@Scheduled
def rms_norm_grad(
    schedule: Schedule,
    x: Buffer,
    scale: Buffer | None,
    inv_rms: Buffer,
    y_grad: Buffer,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> None:
    row_norm_grad(
        schedule,
        begin_norm_axis,
        epsilon,
        x=x,
        y_grad=y_grad,
        scale=scale,
        mean=None,
        variance_or_inv_rms=inv_rms,
    )
