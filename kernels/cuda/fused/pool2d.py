"""Launches pool2d.cu, or a reduction if the whole image is one window."""

import math
from typing import Any

from placeops.kernels.common import ceil_div
from placeops.opdefs.images.pool2d import PoolAxis, pool_axes

from ..generated import primitive
from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from ..sources import Source

_THREADS = 256


def _is_whole(along: PoolAxis) -> bool:
    covers = along.adaptive or (along.before == 0 and along.kernel >= along.size)
    return along.out_size == 1 and covers


def _fields(along: PoolAxis) -> dict[str, Any]:
    return {name: value for name, value in along._asdict().items() if name != "axis"}


@Scheduled
def pool2d(schedule: Schedule, x: Buffer, *, pooling_type: str, **attrs: Any) -> None:
    (out,) = schedule.outputs
    if out.size == 0:
        return
    rows, columns = pool_axes(x.shape, **attrs)
    if not (_is_whole(rows) and _is_whole(columns)):
        schedule.launch(
            Source.of("fused/pool2d.cu", T=x.dtype),
            f"pool_{pooling_type}",
            ceil_div(out.size, _THREADS),
            _THREADS,
            x=x,
            out=out,
            elements=out.size,
            inner=math.prod(x.shape[columns.axis + 1 :]),
            rows=_fields(rows),
            columns=_fields(columns),
        )
    else:
        op = "reduce_max" if pooling_type == "max" else "reduce_mean"
        primitive(schedule, op, [x], out, axes=(rows.axis, columns.axis))
