"""Small things that several back ends need."""

from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.registry import Context


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def all_zeros(ctx: Context, xp: Any = np) -> Callable[..., Any]:
    """The kernel for an empty input, whose every sum is 0. `xp` is NumPy or CuPy."""
    if isinstance(ctx.outputs, tuple):
        return lambda *_: tuple(meta and xp.zeros(meta.shape, meta.dtype) for meta in ctx.outputs)
    return lambda *_: xp.zeros(ctx.outputs.shape, ctx.outputs.dtype)
