import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from placeops.opdefs.common.windows import channels_first, from_channels_first, windows_of
from placeops.registry import Array, Context, Shape, require_host_memory

from .common import formula

_TILE_ELEMENTS = 1 << 19
"""The patch matrix is made a tile at a time, which stays in cache until BLAS has read it."""


def _tiles(shape: Shape, elements_each: int) -> Iterator[tuple[slice, ...]]:
    """Cuts a grid, keeping its last axes whole while they fit."""
    room, cuts = _TILE_ELEMENTS // elements_each, []
    for size in reversed(shape):
        step = max(min(size, room), 1)
        cuts.append([slice(start, start + step) for start in range(0, size, step)])
        room //= size
    return itertools.product(*reversed(cuts))


@formula
def conv2d(ctx: Context, input: Array, filter: Array, **attrs: Any) -> Array:
    return correlate(ctx, input, filter, **attrs)


def correlate(
    ctx: Context, input: Array, filter: Array, *, groups: int, data_format: str, **window: Any
) -> Array:
    """In the dtype of its inputs, whatever that of the op's output is."""
    if not (input.size and filter.size):
        return np.zeros(ctx.outputs.shape, input.dtype)
    x = channels_first(input, data_format)
    h, w = windows_of(x.shape[2:], filter.shape[2:], **window)
    batch, terms = len(x), math.prod(filter.shape[1:])
    padded_shape = (*x.shape[:2], h.span + h.slack, w.span + w.slack)
    require_host_memory(x.itemsize * (math.prod(padded_shape) + terms * w.out_size))
    if padded_shape != x.shape:
        padded = np.zeros(padded_shape, x.dtype)
        padded[:, :, h.before : h.before + h.size, w.before : w.before + w.size] = x
        x = padded
    x = x.reshape(batch, groups, -1, *x.shape[2:])
    view = sliding_window_view(x, (h.span, w.span), (3, 4))
    view = view[..., :: h.stride, :: w.stride, :: h.dilation, :: w.dilation]
    weights = filter.reshape(groups, -1, terms)
    out = np.empty((batch, *weights.shape[:2], h.out_size * w.out_size), x.dtype)
    for samples, group, rows in _tiles((batch, groups, h.out_size), terms * w.out_size):
        tile = view[samples, group, :, rows].transpose(0, 1, 2, 5, 6, 3, 4)
        columns = np.ascontiguousarray(tile).reshape(*tile.shape[:2], terms, -1)
        pixels = slice(rows.start * w.out_size, rows.stop * w.out_size)
        np.matmul(weights[group], columns, out=out[samples, group, :, pixels])
    return from_channels_first(out.reshape(batch, -1, h.out_size, w.out_size), data_format)
