"""A patch gather and cuBLAS, or for a depthwise filter one direct kernel."""

import math
from dataclasses import replace
from typing import Any

from placeops.kernels.common import ceil_div
from placeops.opdefs.common.windows import Window, nchw, windows_of

from ..primitives.blas import gemm
from ..primitives.transpose import transpose
from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from ..sources import Source

_THREADS = 256
_MOST_DIRECT_TAPS = 1024
"""In the depthwise kernel, one thread adds up all the taps of an output.

A filter gradient has far more taps and few outputs, so it goes to cuBLAS.
"""


def _fields(window: Window) -> dict[str, int]:
    kept = {name: getattr(window, name) for name in ("size", "stride", "dilation", "before")}
    return {"taps": window.kernel, "out_size": window.out_size, **kept}


@Scheduled
def conv2d(
    schedule: Schedule, x: Buffer, filter: Buffer, *, groups: int, data_format: str, **window: Any
) -> None:
    (out,) = schedule.outputs
    if not (x.size and filter.size):
        schedule.zero(out)
        return
    (batch, channels, *sizes), (filters, depth, *_) = nchw(x.shape, data_format), filter.shape
    rows, columns = windows_of(tuple(sizes), filter.shape[2:], **window)
    terms, pixels = math.prod(filter.shape[1:]), rows.out_size * columns.out_size
    channels_last = data_format == "NHWC"

    def launch(kernel: str, elements: int, **fields: Any) -> None:
        geometry = {"rows": _fields(rows), "columns": _fields(columns), "channels": channels}
        schedule.launch(
            Source.of("fused/conv2d.cu", T=x.dtype),
            kernel,
            ceil_div(elements, _THREADS),
            _THREADS,
            x=x,
            elements=elements,
            input=geometry | {"channels_last": channels_last},
            **fields,
        )

    if depth == 1 and terms <= _MOST_DIRECT_TAPS:
        counts = {"filters": filters, "filters_per_channel": filters // groups}
        launch("depthwise", out.size, filter=filter, out=out, **counts)
        return

    is_pointwise = all(
        (each.kernel, each.stride, each.before, each.after) == (1, 1, 0, 0)
        for each in (rows, columns)
    )
    if is_pointwise and not channels_last:
        patches = x
    else:
        patches = schedule.scratch(batch * groups * terms * pixels, x.dtype)
        launch("im2col", patches.size, patches=patches)
    patches = replace(patches, shape=(batch, groups, terms, pixels))
    weights = replace(filter, shape=(groups, filters // groups, terms))
    if channels_last and groups == 1:
        out = replace(out, shape=(batch, 1, pixels, filters))
        gemm(schedule, patches, weights, out, op_a="T", op_b="T")
        return
    product = schedule.scratch(out.size, out.dtype) if channels_last else out
    gemm(schedule, weights, patches, replace(product, shape=(batch, *weights.shape[:2], pixels)))
    if channels_last:
        product = replace(product, shape=(batch, filters, pixels))
        transpose(schedule, product, replace(out, shape=(batch, pixels, filters)), (0, 2, 1))
