from placeops.opdefs.common.rows import matrix_shape

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule, vector_width
from .rowwise.norms import norm_kernels, norm_scalars, row_norm_grad
from .rowwise.passes import over_rows


@Scheduled
def layer_norm(
    schedule: Schedule,
    x: Buffer,
    scale: Buffer | None,
    bias: Buffer | None,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> None:
    if x.size == 0:
        schedule.zero(*schedule.outputs)
        return
    y, mean, variance = schedule.outputs
    rows, length = matrix_shape(x, begin_norm_axis)
    width = vector_width(x.dtype, length, x, scale, bias)
    kernels = norm_kernels("layer_norm", width, x, scale, bias)
    buffers = {"x": x, "scale": scale, "bias": bias, "y": y, "mean": mean, "variance": variance}
    over_rows(schedule, kernels, rows, length, **buffers, **norm_scalars(length, epsilon))


@Scheduled
def layer_norm_grad(
    schedule: Schedule,
    x: Buffer,
    scale: Buffer | None,
    bias: Buffer | None,
    mean: Buffer,
    variance: Buffer,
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
        mean=mean,
        variance_or_inv_rms=variance,
    )
