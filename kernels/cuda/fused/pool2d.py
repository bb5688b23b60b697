"""Launches pool2d.cu, or a reduction if the whole image is one window."""

from typing import Any

from placeops.opdefs.images.pool2d import PoolAxis, pool_axes
from placeops.registry import DType, as_dtype

from ..generated import primitive
from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from ..sources import Source
from .images import ImagePair


def _is_whole(along: PoolAxis) -> bool:
    covers = along.adaptive or (along.before == 0 and along.kernel >= along.size)
    return along.out_size == 1 and covers


def position_dtype(rows: PoolAxis, columns: PoolAxis) -> DType:
    return as_dtype("int32" if rows.size * columns.size < 2**31 else "int64")


def launch(
    schedule: Schedule,
    kernel: str,
    images: ImagePair,
    axes: list[PoolAxis],
    size: int,
    /,
    **arrays: Any,
) -> None:
    rows, columns = ({k: x for k, x in each._asdict().items() if k != "axis"} for each in axes)
    source = Source.of(
        "fused/pool2d.cu", T=images.x.dtype, V=images.width, Position=position_dtype(*axes)
    )
    fields = {"result": None, "winners": None} | arrays
    images.launch(schedule, source, kernel, size, rows=rows, columns=columns, **fields)


@Scheduled
def pool2d(schedule: Schedule, x: Buffer, *, pooling_type: str, **attrs: Any) -> None:
    (out,) = schedule.outputs
    if out.size == 0:
        return
    rows, columns = axes = pool_axes(x.shape, **attrs)
    if _is_whole(rows) and _is_whole(columns):
        op = "reduce_max" if pooling_type == "max" else "reduce_mean"
        primitive(schedule, op, [x], out, axes=(rows.axis, columns.axis))
    else:
        images = ImagePair(x, out, rows.axis)
        launch(schedule, f"pool_{pooling_type}", images, axes, out.size, source=x, result=out)
