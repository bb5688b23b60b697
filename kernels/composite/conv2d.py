import math
from typing import Any

from placeops.opdefs.common.windows import channels_first, from_channels_first, im2col, windows_of
from placeops.program import Tensor


def conv2d(
    ctx: Any, input: Tensor, filter: Tensor, *, groups: int, data_format: str, **window: Any
) -> Any:
    if not (input.size and filter.size):
        return None
    x = channels_first(input, data_format)
    columns = im2col(x, windows_of(x.shape[2:], filter.shape[2:], **window), 0)
    batch, terms, sizes = x.shape[0], math.prod(filter.shape[1:]), columns.shape[3:]
    out = filter.reshape(groups, -1, terms) @ columns.reshape(batch, groups, terms, -1)
    return from_channels_first(out.reshape(batch, -1, *sizes), data_format)
