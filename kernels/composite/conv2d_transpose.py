from typing import Any

from placeops.opdefs.common.windows import channels_first, fold, from_channels_first
from placeops.opdefs.images.conv2d_transpose import output_windows
from placeops.program import Tensor


def conv2d_transpose(
    ctx: Any, x: Tensor, filter: Tensor, *, groups: int, data_format: str, **window: Any
) -> Any:
    if not (x.size and filter.size):
        return None
    x = channels_first(x, data_format)
    (batch, channels, *sizes), kernel = x.shape, filter.shape[2:]
    weights = filter.reshape(groups, channels // groups, -1)
    columns = weights.matmul(x.reshape(batch, *weights.shape[:2], -1), transpose_x=True)
    # col2im, for one axis after the other: [N, C, taps, rows, taps, columns].
    out = columns.reshape(batch, -1, *kernel, *sizes).transpose(0, 1, 2, 4, 3, 5)
    for axis, each in enumerate(output_windows(tuple(sizes), kernel, **window), 2):
        out = fold(out, axis, each.positions()[:, : out.shape[axis + 1]], each.size)
    return from_channels_first(out, data_format)
