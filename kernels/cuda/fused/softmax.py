import math
from collections.abc import Callable
from typing import Any

import cupy as cp

from placeops.kernels.common import all_zeros, ceil_div
from placeops.registry import Context, TensorMeta

from .launch import Launch, staged_on_device, vectorised
from .sources import Instance
from .walks import FEWEST_LOADS, band_columns, over_rows, threads_for


def _plan(ctx: Context, direction: str, inputs: int, axis: int) -> Callable[..., Any]:
    x = ctx.outputs
    if x.size == 0:
        return all_zeros(ctx, cp)
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])

    def plan(width: int) -> Callable[..., Any]:
        code = Instance("softmax.cu", x.dtype.name, width)
        if inner == 1:
            return over_rows(code, f"{direction}_rows", outer, length).making(ctx)
        columns = band_columns(inner // width, width * x.dtype.itemsize)
        blocks = outer * ceil_div(inner // width, columns)
        threads = threads_for(columns * ceil_div(length, FEWEST_LOADS))
        sizes = {"outer": outer, "length": length, "inner": inner, "columns": columns}
        return Launch(code, f"{direction}_bands", blocks, threads, **sizes).making(ctx)

    return vectorised(plan, x, length if inner == 1 else inner, streamed=tuple(range(inputs)))


@staged_on_device
def softmax(ctx: Context, x: TensorMeta, *, axis: int) -> Callable[..., Any]:
    return _plan(ctx, "forward", 1, axis)


@staged_on_device
def softmax_grad(ctx: Context, *_: TensorMeta, axis: int) -> Callable[..., Any]:
    return _plan(ctx, "backward", 2, axis)
