from typing import Any

from placeops.program import Tensor


def embedding(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
    return weight.take(x, 0)
