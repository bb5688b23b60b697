"""Launches gate.cu, for gelu and silu."""

from collections.abc import Callable
from typing import Any

import cupy as cp

from placeops.kernels.common import all_zeros, ceil_div
from placeops.opdefs.gatekit import SATURATED
from placeops.registry import Context

from .launch import Launch, vectorised
from .sources import Instance
from .walks import THREADS


def plan_gate(ctx: Context, kernel: str, **scalars: float) -> Callable[..., Any]:
    """A function of x for the op, or of x and out_grad for its gradient."""
    x = ctx.outputs
    if x.size == 0:
        return all_zeros(ctx, cp)

    def plan(width: int) -> Callable[..., Any]:
        code, blocks = Instance("gate.cu", x.dtype.name, width), ceil_div(x.size // width, THREADS)
        launch = Launch(code, kernel, blocks, THREADS, size=x.size, saturated=SATURATED, **scalars)
        return launch.making(ctx)

    run = vectorised(plan, x, x.size, streamed=(0, 1))
    return lambda x, out_grad=None: run(x, out_grad)
