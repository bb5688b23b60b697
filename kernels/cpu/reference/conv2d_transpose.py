from typing import Any

import numpy as np

from placeops.opdefs.common.windows import Window, channels_first, from_channels_first
from placeops.opdefs.images.conv2d_transpose import output_windows
from placeops.registry import Array, Context, require_host_memory

from .common import formula


def _overlap_add(columns: Array, window: Window) -> Array:
    """[..., taps, out_size, inner] -> [..., size, inner]."""
    *outer, taps, out_size, inner = columns.shape
    shape = (*outer, window.before + window.size + window.after, inner)
    require_host_memory(columns.itemsize * columns.size // (taps * out_size) * shape[-2])
    out, steps = np.zeros(shape, columns.dtype), (window.dilation, window.stride)
    if out_size < taps:  # the two play the same part, so loop over the fewer
        columns, steps = columns.swapaxes(-2, -3), (window.stride, window.dilation)
    for k in range(columns.shape[-3]):
        out[..., k * steps[0] :: steps[1], :][..., : columns.shape[-2], :] += columns[..., k, :, :]
    return out[..., window.before : window.before + window.size, :]


@formula
def conv2d_transpose(
    ctx: Context, x: Array, filter: Array, *, groups: int, data_format: str, **window: Any
) -> Array:
    if not (x.size and filter.size):
        return np.zeros(ctx.outputs.shape, x.dtype)
    x = channels_first(x, data_format)
    batch, channels, rows, width = x.shape
    h, w = output_windows((rows, width), filter.shape[2:], **window)
    weights = filter.reshape(groups, channels // groups, -1)
    require_host_memory(x.itemsize * batch * groups * weights.shape[2] * rows * width)
    columns = weights.mT @ x.reshape(batch, *weights.shape[:2], -1)
    columns = columns.reshape(batch, -1, h.kernel, w.kernel, rows, width)
    tall = _overlap_add(columns.swapaxes(2, 3), h)  # [N, C, taps, H, columns]
    out = _overlap_add(tall.swapaxes(2, 3)[..., None], w)[..., 0]
    return from_channels_first(out, data_format)
