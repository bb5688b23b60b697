"""Small things that several back ends need."""

from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.registry import Array, Context, require_host_memory


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def require_room_to_widen(*tensors: Array) -> None:
    """Hold the float32 copies of 16-bit arrays or TensorMetas to the host's free memory."""
    require_host_memory(sum(4 * x.size for x in tensors if x is not None and x.dtype.itemsize == 2))


def all_zeros(ctx: Context, xp: Any = np) -> Callable[..., Any]:
    """The kernel for an empty input, whose every sum is 0. `xp` is NumPy or CuPy."""
    if isinstance(ctx.outputs, tuple):
        return lambda *_: tuple(meta and xp.zeros(meta.shape, meta.dtype) for meta in ctx.outputs)
    return lambda *_: xp.zeros(ctx.outputs.shape, ctx.outputs.dtype)
