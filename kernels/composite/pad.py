from typing import Any

from placeops.opdefs.indexing.pad import pairs, sources
from placeops.opdefs.primitives.indexing import concat
from placeops.program import Tensor


def pad(ctx: Any, x: Tensor, *, paddings: tuple[int, ...], pad_value: float, mode: str) -> Tensor:
    for axis, pair in enumerate(pairs(paddings)):
        if mode == "constant":
            before, after = (
                x.full(pad_value, (*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in pair
            )
            x = concat([before, x, after], axis) if any(pair) else x
        elif any(pair):
            x = x.take(sources(x.shape[axis], *pair, mode), axis)
    return x
