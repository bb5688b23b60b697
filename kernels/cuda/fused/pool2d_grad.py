from typing import Any

from placeops.opdefs.images.pool2d import pool_axes

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from .images import ImagePair
from .pool2d import launch, position_dtype


@Scheduled
def pool2d_grad(
    schedule: Schedule, x: Buffer, out_grad: Buffer, *, pooling_type: str, **attrs: Any
) -> None:
    if x.size == 0:
        return
    axes, winners = pool_axes(x.shape, **attrs), None
    images = ImagePair(x, out_grad, axes[0].axis)
    if pooling_type == "max":
        winners = schedule.scratch(out_grad.size, position_dtype(*axes))
        launch(schedule, "pool_winners", images, axes, out_grad.size, source=x, winners=winners)
    arrays = {"source": out_grad, "result": schedule.outputs[0], "winners": winners}
    launch(schedule, f"pool_{pooling_type}_grad", images, axes, x.size, **arrays)
