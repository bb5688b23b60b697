from placeops.kernels.common import outer_axis_inner

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule, vector_width
from .rowwise.passes import over_columns, over_rows
from .rowwise.tiling import KernelSet


def _launch_along_axis(
    schedule: Schedule, name: str, axis: int, inputs: dict[str, Buffer], output: str, state: int
) -> None:
    (result,) = schedule.outputs
    if result.size == 0:
        return
    buffers = inputs | {output: result}
    outer, length, inner = outer_axis_inner(result.shape, axis)
    width = vector_width(result.dtype, length if inner == 1 else inner, *inputs.values())
    geometry = "Rows" if inner == 1 else "Columns"
    kernels = KernelSet.of(
        name, result.dtype, width, inputs=len(inputs), state=state, Geometry=geometry
    )
    if inner == 1:
        over_rows(schedule, kernels, outer, length, **buffers)
    else:
        over_columns(schedule, kernels, (outer, length, inner), **buffers)


@Scheduled
def softmax(schedule: Schedule, x: Buffer, *, axis: int) -> None:
    _launch_along_axis(schedule, "softmax", axis, {"x": x}, "out", state=2)


@Scheduled
def softmax_grad(schedule: Schedule, out: Buffer, out_grad: Buffer, *, axis: int) -> None:
    _launch_along_axis(
        schedule, "softmax_grad", axis, {"out": out, "out_grad": out_grad}, "x_grad", state=1
    )
