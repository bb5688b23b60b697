from typing import Any

from placeops.program import Tensor

from .common import total


def log_softmax(ctx: Any, x: Tensor, *, axis: int) -> Tensor:
    # Not x - (max + log(sum)): beside a large maximum the logarithm would be rounded away.
    shifted = x - x.max(axis, keepdims=True).detach()
    return shifted - total(shifted.exp(), axis).log()
