import math
from typing import Any

from placeops.opdefs.common.windows import channels_first, from_channels_first, im2col, windows_of
from placeops.opdefs.composed.common import call
from placeops.program import Tensor


def conv2d_integer(
    ctx: Any,
    input: Tensor,
    filter: Tensor,
    input_zero_point: Tensor | None,
    filter_zero_point: Tensor | None,
    *,
    groups: int,
    data_format: str,
    **window: Any,
) -> Any:
    if not (input.size and filter.size):
        return None
    x = channels_first(input, data_format)
    windows = windows_of(x.shape[2:], filter.shape[2:], **window)
    columns = im2col(x, windows, 0 if input_zero_point is None else input_zero_point)
    batch, terms, sizes = x.shape[0], math.prod(filter.shape[1:]), columns.shape[3:]
    if filter_zero_point is not None and filter_zero_point.ndim:
        filter_zero_point = filter_zero_point.reshape(groups, -1, 1)
    operands = filter.reshape(groups, -1, terms), columns.reshape(batch, groups, terms, -1)
    out = call("matmul_integer", *operands, filter_zero_point, input_zero_point)
    return from_channels_first(out.reshape(batch, -1, *sizes), data_format)
