from placeops.opdefs.common.rows import matrix_shape

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule, vector_width
from .rowwise.norms import norm_kernels, norm_scalars
from .rowwise.passes import over_rows


@Scheduled
def skip_layernorm(
    schedule: Schedule,
    x: Buffer,
    y: Buffer,
    scale: Buffer | None,
    bias: Buffer | None,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> None:
    if x.size == 0:
        return
    out, total = schedule.outputs
    rows, length = matrix_shape(x, begin_norm_axis)
    width = vector_width(x.dtype, length, x, y, scale, bias)
    kernels = norm_kernels("skip_layernorm", width, x, scale, bias, inputs=2)
    buffers = {"x": x, "y": y, "scale": scale, "bias": bias, "out": out, "sum": total}
    buffers |= {"mean": None, "variance": None}
    over_rows(schedule, kernels, rows, length, **buffers, **norm_scalars(length, epsilon))
