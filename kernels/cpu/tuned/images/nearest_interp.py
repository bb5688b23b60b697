"""nearest_interp on x as [images, height, width, channels], as pool2d has it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from placeops.kernels.common import all_zeros
from placeops.opdefs.common.interpolation import spatial_axes
from placeops.opdefs.images.nearest_interp import taps
from placeops.registry import Context, Staged, StagedCall, TensorMeta

from ...threads import task_count
from ..runtime.jit import In, Out
from ..runtime.memory import with_output
from ..runtime.pointers import Table, copy_bytes
from ..runtime.thread_pool import Tasks
from ..vector.loops import split_range


@Tasks
def _resize(
    task: int,
    tasks: int,
    height: int,
    width: int,
    channels: int,
    rows: Table,
    columns: Table,
    x: In,
    out: Out,
) -> None:
    """The tables hold each output row's and column's source. A repeated row is copied whole."""
    pixel = channels * x.itemsize
    length = columns.size * pixel
    first, last = split_range(out.size // (columns.size * channels), task, tasks)
    image, y = divmod(first, rows.size)
    previous = -1
    for number in range(first, last):
        source, target = image * height + rows[y], np.intp(out.ctypes.data) + number * length
        if source == previous:
            copy_bytes(target, target - length, length)
        else:
            start = np.intp(x.ctypes.data) + source * width * pixel
            for out_column, column in enumerate(columns):
                copy_bytes(target + out_column * pixel, start + column * pixel, pixel)
        previous = source
        image, y = (image, y + 1) if y + 1 < rows.size else (image + 1, 0)


@Staged
def nearest_interp(ctx: Context, x: TensorMeta, **attrs: Any) -> StagedCall:
    out = ctx.outputs
    if out.size == 0:
        return all_zeros(ctx)
    height, width = spatial_axes(x.shape, **attrs)
    channels = math.prod(x.shape[width.dim + 1 :])
    sources = (taps(axis, **attrs)[0][0] for axis in (height, width))
    tasks = min(task_count(2 * out.size * x.dtype.itemsize), out.size // (width.out * channels))
    resize = _resize.bind(x.dtype, tasks, height.size, width.size, channels, *sources)
    return with_output(out, resize, is_recordable=True)
