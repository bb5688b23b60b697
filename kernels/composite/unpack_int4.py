from typing import Any

from placeops.opdefs.primitives.indexing import concat
from placeops.program import Tensor


def unpack_int4(ctx: Any, x: Tensor, *, dtype: str, size: int | None) -> Tensor:
    pairs = x.astype("int32").reshape(x.size, 1)
    nibbles = [pairs % 16, pairs // 16]
    if dtype == "int8":  # two's complement
        nibbles = [each - each // 8 * 16 for each in nibbles]
    both = concat([each.astype(dtype) for each in nibbles], 1)
    return both.reshape(*x.shape[:-1], 2 * x.shape[-1])[..., :size]
