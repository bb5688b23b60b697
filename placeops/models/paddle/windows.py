"""Convolution and pooling. Paddle saves the 1-D forms as 2-D ones, which are our ops."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from placeops.opdefs.common.windows import Window
from placeops.program import Tensor

from ..lowering import pooling
from ..lowering.common import channels_first, from_channels_first, on_axis, op, positions
from ..lowering.convolution import conv, conv_transpose
from ..lowering.table import Ints
from ..lowering.windows import col2im, im2col, same, sliding, taps_of
from .entries import LAYOUTS, entry

_LOWEST = float(np.finfo(np.float32).min)
_WINDOW_ATTRS: dict[str, Any] = dict.fromkeys(["strides", "paddings"])
_WINDOW_ATTRS |= {"data_format": LAYOUTS, "padding_algorithm": ("EXPLICIT", "SAME", "VALID")}
_CONV_ATTRS = _WINDOW_ATTRS | dict.fromkeys(["dilations", "groups"])
_POOL_ATTRS: dict[str, Any] = _WINDOW_ATTRS | dict.fromkeys(["ceil_mode", "exclusive", "adaptive"])
_POOL_ATTRS |= {"global_pooling": None, "pooling_type": ("max", "avg")}
_LP_ATTRS = _POOL_ATTRS.copy()
_LP_ATTRS.update(pooling_type=["lp"], global_pooling=[False], adaptive=[False])


def _as_paddle_runs(attrs: dict[str, Any]) -> dict[str, Any]:
    """Paddle saves a layer's dilations with SAME padding too, and then runs with 1."""
    is_ignored = attrs.get("padding_algorithm") == "SAME" and "dilations" in attrs
    return attrs | {"dilations": [1] * len(attrs["strides"])} if is_ignored else attrs


def _windows(sizes: Sequence[int], kernel: Sequence[int], attrs: dict[str, Any]) -> list[Window]:
    """`paddings` has a number for each axis, or a pair."""
    pads, algorithm = attrs["paddings"], attrs.get("padding_algorithm", "EXPLICIT")
    pads = [n for n in pads for _ in range(2)] if len(pads) == len(sizes) else pads
    pairs = list(zip(pads[::2], pads[1::2], strict=True)) if algorithm == "EXPLICIT" else []
    dilations = _as_paddle_runs(attrs).get("dilations", ())
    found = sliding(sizes, kernel, attrs["strides"], dilations, pairs)
    return list(map(same, found)) if algorithm == "SAME" else found


# Convolution


@entry("conv2d depthwise_conv2d", **_CONV_ATTRS)
def _conv2d(x: Tensor, filter: Tensor, **attrs: Any) -> Tensor:
    return op("conv2d", x, filter, **_as_paddle_runs(attrs))


@entry("conv2d_transpose depthwise_conv2d_transpose", **_CONV_ATTRS, output_padding=None)
def _conv2d_transpose(x: Tensor, filter: Tensor, output_size: Ints, **attrs: Any) -> Tensor:
    return op("conv2d_transpose", x, filter, output_size=output_size, **_as_paddle_runs(attrs))


@entry("conv3d", **_CONV_ATTRS)
def _conv3d(x: Tensor, filter: Tensor, *, data_format: str, groups: int, **attrs: Any) -> Tensor:
    x = channels_first(x, data_format)
    y = conv(x, filter, _windows(x.shape[2:], filter.shape[2:], attrs), groups)
    return from_channels_first(y, data_format)


@entry("conv3d_transpose", **_CONV_ATTRS, output_padding=None, output_size=None)
def _conv3d_transpose(x: Tensor, filter: Tensor, *, data_format: str, **attrs: Any) -> Tensor:
    x, windows = channels_first(x, data_format), []
    extras, sizes = attrs["output_padding"] or [0] * 3, attrs["output_size"]
    for k, each in enumerate(_windows(x.shape[2:], filter.shape[2:], attrs)):
        whole = (each.size - 1) * each.stride + each.span - each.before
        windows.append(each._replace(after=whole - sizes[k] if sizes else each.after - extras[k]))
    return from_channels_first(conv_transpose(x, filter, windows, attrs["groups"]), data_format)


# Pooling


def _pool_windows(x: Tensor, kernel: Sequence[int], attrs: dict[str, Any]) -> list[Window]:
    windows = _windows(x.shape[2:], kernel, attrs)
    if attrs.get("ceil_mode"):
        windows = [pooling.ceiled(each, may_start_in_padding=True) for each in windows]
    return list(map(pooling.overhanging, windows))


def _fill_empty_windows(y: Tensor, x: Tensor, kernel: Ints, attrs: dict[str, Any]) -> Tensor:
    """Where a window holds no pixel, Paddle leaves the lowest float32, or may divide 0 by 0."""
    if attrs.get("adaptive") or attrs.get("global_pooling"):
        return y
    is_max, first = attrs["pooling_type"] == "max", 1 if attrs["data_format"][-1] == "C" else 2
    windows = _windows(x.shape[first : first + len(kernel)], kernel, attrs)
    for axis, (size, taps, stride, _, before, _) in enumerate(windows, first):
        if size and taps > before and (y.shape[axis] - 1) * stride - before < size:
            continue  # the first and the last window hold one, so no size need be read
        start = positions(y.shape[axis]) * stride - before
        stop = np.minimum(start + taps, size + before)
        count = stop.clip(None, size) - start.clip(0)
        is_empty = count <= 0 if is_max else (count if attrs["exclusive"] else stop - start) == 0
        if is_empty.any():
            y = y.where(on_axis(~is_empty, axis, y.ndim), _LOWEST if is_max else math.nan)
    return y


@entry("pool2d", **_POOL_ATTRS)
def _pool2d(x: Tensor, kernel_size: Ints, **attrs: Any) -> Tensor:
    y = op("pool2d", x, kernel_size=kernel_size, **attrs)
    return _fill_empty_windows(y, x, kernel_size, attrs)


@entry("pool3d", **_POOL_ATTRS)
def _pool3d(x: Tensor, *, kernel_size: list[int], **attrs: Any) -> Tensor:
    y, kind = channels_first(x, attrs["data_format"]), attrs["pooling_type"]
    if attrs["adaptive"] or attrs["global_pooling"]:
        y = pooling.adaptive_pool(y, [1] * 3 if attrs["global_pooling"] else kernel_size, kind)
    elif kind == "max":
        y = pooling.max_pool(y, _pool_windows(y, kernel_size, attrs))
    else:  # Paddle counts as much padding after an axis as before it, whatever is there
        windows = _pool_windows(y, kernel_size, attrs)
        counted = None if attrs["exclusive"] else [(each.before,) * 2 for each in windows]
        y = pooling.average_pool(y, windows, counted)
    return _fill_empty_windows(from_channels_first(y, attrs["data_format"]), x, kernel_size, attrs)


@entry("lp_pool2d", **_LP_ATTRS)
def _lp_pool2d(x: Tensor, *, kernel_size: list[int], norm_type: float, **attrs: Any) -> Tensor:
    if norm_type == math.inf:  # Paddle takes the maximum of x, not of |x|
        return _pool2d(x, kernel_size, **attrs | {"pooling_type": "max"})
    x = channels_first(x, attrs["data_format"])
    y = pooling.lp_pool(x, _pool_windows(x, kernel_size, attrs), norm_type)
    return from_channels_first(y, attrs["data_format"])


def _max_with_index(x: Tensor, tables: list[pooling.Taps]) -> tuple[Tensor, Tensor]:
    steps = [math.prod(x.shape[axis + 1 :]) for axis in range(2, x.ndim)]
    y, index = pooling.max_with_index(x, tables, steps)
    return y, index.astype("int32")


@entry(
    "max_pool2d_with_index max_pool3d_with_index",
    global_pooling=[False],
    **dict.fromkeys(["strides", "paddings", "ceil_mode"]),
)
def _max_pool_with_index(x: Tensor, *, kernel_size: list[int], adaptive: bool, **attrs: Any) -> Any:
    if adaptive:
        pairs = zip(x.shape[2:], kernel_size, strict=True)
        return _max_with_index(x, [pooling.adaptive_taps(*pair) for pair in pairs])
    return _max_with_index(x, list(map(taps_of, _pool_windows(x, kernel_size, attrs))))


@entry("fractional_max_pool2d fractional_max_pool3d", return_mask=None)
def _fractional_max_pool(
    x: Tensor, *, output_size: list[int], kernel_size: list[int], random_u: float
) -> tuple[Tensor, Tensor]:
    tables = []
    for size, count, k in zip(x.shape[2:], output_size, kernel_size, strict=True):
        # Graham's pseudo-random sequence, in float32 as in Paddle, since it is truncated.
        alpha, u = np.float32(size - k) / np.float32(count - (k > 0)), np.float32(random_u)
        if not k:
            base = size // count
            u *= min((base + 2) / alpha - 1, (size + 1 - base) / alpha - (count - 1))
        edges = ((positions(count + 1).astype(np.float32) + u) * alpha).astype(np.int64)
        edges -= edges[0]
        tables.append(pooling.taps_between(edges[:-1], edges[:-1] + k if k else edges[1:], size))
    return _max_with_index(x, tables)


# The windows are already in the indices and the output's size.
@entry("unpool", data_format=["NCHW"], ksize=None, strides=None, padding=None)
@entry("unpool3d", data_format=["NCDHW"], ksize=None, strides=None, paddings=None)
def _unpool(x: Tensor, index: Tensor, output_size: Ints) -> Tensor:
    return pooling.unpool(x, index, output_size)


# Patches. Their paddings are top, left, bottom, right.


@entry("unfold")
def _unfold(x: Tensor, *, kernel_sizes: Any, strides: Any, paddings: Any, dilations: Any) -> Tensor:
    pads = list(zip(paddings[:2], paddings[2:], strict=True))
    return im2col(x, sliding(x.shape[2:], kernel_sizes, strides, dilations, pads))


@entry("fold")
def _fold(
    x: Tensor, *, output_sizes: Any, kernel_sizes: Any, strides: Any, paddings: Any, dilations: Any
) -> Tensor:
    pads = list(zip(paddings[:2], paddings[2:], strict=True))
    return col2im(x, sliding(output_sizes, kernel_sizes, strides, dilations, pads))
