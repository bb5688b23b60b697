"""Convolutions of any rank, as calls of the 2-D ops: a further axis's taps become channels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from placeops.opdefs.common.windows import unfold
from placeops.opdefs.primitives.indexing import concat
from placeops.program import Tensor
from placeops.registry import require

from .common import on_axis, op, positions, require_table
from .movement import padded
from .windows import Windows, as_2d, attrs_2d, taps_of


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    require(bias.shape == y.shape[1:2], f"the bias must be {y.shape[1:2]}, got {bias.shape}.")
    total: Tensor = y + on_axis(bias, 1, y.ndim)
    return total


def _in_2d(
    call: Callable[..., Tensor], x: Tensor, w: Tensor, windows: Windows, groups: int
) -> Tensor:
    dilations = [1, *(each.dilation for each in windows)][-2:]
    y = call(as_2d(x), as_2d(w), dilations=dilations, groups=groups, **attrs_2d(windows))
    return y[:, :, 0] if x.ndim == 3 else y


def _as_samples(x: Tensor) -> Tensor:
    """[N, C, outputs, taps, ...] as [N * outputs, C * taps, ...]."""
    n, c, outputs, taps, *rest = x.shape
    return x.transpose(0, 2, 1, *range(3, x.ndim)).reshape(n * outputs, c * taps, *rest)


def conv(
    x: Tensor,
    w: Tensor,
    windows: Windows,
    groups: int,
    conv2d: Callable[..., Tensor] = partial(op, "conv2d"),  # noqa: B008
    fill: Any = 0,
) -> Tensor:
    """w is [filters, C / groups, *kernel]. `conv2d` may be another op, which pads by `fill`."""
    if len(windows) <= 2:
        return _in_2d(conv2d, x, w, windows, groups)
    planes = taps_of(windows[0]).T
    filters = w.reshape(w.shape[0], w.shape[1] * w.shape[2], *w.shape[3:])
    y = conv(_as_samples(unfold(x, 2, planes, fill)), filters, windows[1:], groups, conv2d, fill)
    y = y.reshape(x.shape[0], len(planes), *y.shape[1:])
    return y.transpose(0, 2, 1, *range(3, y.ndim))


def conv_transpose(x: Tensor, w: Tensor, windows: Windows, groups: int) -> Tensor:
    """w is [C, filters / groups, *kernel]. A pad crops the output, and a negative one extends it.

    Tap k of plane i lands at i * stride + k * dilation - before. Outputs that the same taps reach
    are one call, with those taps as channels. Zeros for the others would make NaN of an infinite w.
    """
    if len(windows) <= 2:
        # An axis that is extended is cropped afterwards, since the crop alone may leave nothing.
        outer = [(-a, -b) if min(a, b) < 0 else (0, 0) for *_, a, b in windows]
        inner = [x._replace(before=0, after=0) if min(x[-2:]) < 0 else x for x in windows]
        return padded(_in_2d(partial(op, "conv2d_transpose"), x, w, inner, groups), outer)
    (depth, kernel, stride, dilation, before, after), rest = windows[0], range(3, x.ndim)
    size = (depth - 1) * stride + windows[0].span - before - after
    require(size > 0, f"the paddings crop all of the output, and leave a size of {size}.")
    require_table(size, kernel)
    at = positions(size)[:, None] + before - positions(kernel) * dilation
    planes, missed = divmod(at, stride)
    is_reached = (missed == 0) & (planes >= 0) & (planes < depth)
    kinds, kind_of = np.unique(is_reached, axis=0, return_inverse=True)
    parts = []
    for kind, taps in enumerate(map(np.flatnonzero, kinds)):
        read = planes[kind_of == kind][:, taps]
        filters = w.take(taps, 2).transpose(0, 2, 1, *rest)
        filters = filters.reshape(len(w) * len(taps), w.shape[1], *w.shape[3:])
        y = conv_transpose(_as_samples(x.take(read, 2)), filters, windows[1:], groups)
        parts.append(y.reshape(x.shape[0], len(read), *y.shape[1:]))
    order = kind_of.argsort(kind="stable").argsort()
    return concat(parts, 1).take(order, 1).transpose(0, 2, 1, *rest)
