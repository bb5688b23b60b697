"""Convolution and pooling. Paddle saves the 1-D forms as 2-D ones, and the 3-D ones become 2-D."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.opdefs.common.windows import patches, unfold
from placeops.program import Tensor
from placeops.registry import NotFoundError, require

from ..lowering.common import (
    channels_first,
    constant,
    from_channels_first,
    on_axis,
    op,
    positions,
    same_padding,
    tracer_of,
    window_taps,
)
from ..lowering.formulas import conv_transpose_by_depth, in_compute_dtype, root_of_powers, widened
from ..lowering.indexing import flat_index, is_last_write
from ..lowering.table import Ints
from .entries import LAYOUTS, entry

Table = NDArray[np.int64]

_LOWEST = float(np.finfo(np.float32).min)
_PADDING_ATTRS = {"data_format": LAYOUTS, "padding_algorithm": ("EXPLICIT", "SAME", "VALID")}
_CONV_ATTRS = _PADDING_ATTRS | dict.fromkeys(("strides", "paddings", "dilations", "groups"))
_POOL_ATTRS = _PADDING_ATTRS | dict.fromkeys(
    ("strides", "paddings", "ceil_mode", "exclusive", "adaptive")
)
_POOL_ATTRS |= {"global_pooling": None, "pooling_type": ("max", "avg")}


def _resolve_paddings(
    sizes: Any, kernel: Any, strides: Any, paddings: list[int], algorithm: str
) -> list[int]:
    """Return the padding before and after each spatial axis, as one flat list."""
    require(min(*kernel, *strides) > 0, "kernel sizes and strides must be positive.")
    if algorithm == "SAME":
        each = zip(sizes, kernel, strides, strict=True)
        totals = [same_padding(n, stride, k) for n, k, stride in each]
        return [pad for total in totals for pad in (total // 2, total - total // 2)]
    require(len(paddings) in (len(sizes), 2 * len(sizes)), "paddings has the wrong length.")
    pairs = paddings if len(paddings) > len(sizes) else [pad for pad in paddings for _ in range(2)]
    return pairs if algorithm == "EXPLICIT" else [0] * len(pairs)


def _output_size(size: int, stride: int, kernel: int, dilation: int = 1, ceil: bool = False) -> int:
    return (size - dilation * (kernel - 1) - 1 + ceil * (stride - 1)) // stride + 1


# Convolution


def _as_paddle_runs(attrs: dict[str, Any]) -> dict[str, Any]:
    """Paddle saves a layer's dilations with SAME padding too, and then runs with 1."""
    is_same = attrs["padding_algorithm"] == "SAME"
    return attrs | {"dilations": [1] * len(attrs["strides"])} if is_same else attrs


@entry("conv2d depthwise_conv2d", **_CONV_ATTRS)
def _conv2d(x: Tensor, filter: Tensor, **attrs: Any) -> Tensor:
    return op("conv2d", x, filter, **_as_paddle_runs(attrs))


@entry("conv2d_transpose depthwise_conv2d_transpose", **_CONV_ATTRS, output_padding=None)
def _conv2d_transpose(x: Tensor, filter: Tensor, output_size: Ints, **attrs: Any) -> Tensor:
    return op("conv2d_transpose", x, filter, output_size=output_size, **_as_paddle_runs(attrs))


def _split_depth_attrs(
    x: Tensor, filter: Tensor, attrs: Any
) -> tuple[int, int, list[int], dict[str, Any]]:
    """Return the depth's stride, dilation and pads, and the attributes for height and width."""
    strides, algorithm = attrs["strides"], attrs["padding_algorithm"]
    dilations = _as_paddle_runs(attrs)["dilations"]
    pads = _resolve_paddings(x.shape[2:], filter.shape[2:], strides, attrs["paddings"], algorithm)
    rest = {"strides": strides[1:], "dilations": dilations[1:], "paddings": pads[2:]}
    return strides[0], dilations[0], pads[:2], rest | {"groups": attrs["groups"]}


@entry("conv3d", **_CONV_ATTRS)
def _conv3d(x: Tensor, filter: Tensor, **attrs: Any) -> Tensor:
    """Run a 2-D convolution for each output depth, with the planes that it reads as channels."""
    x = channels_first(x, attrs["data_format"])
    stride, dilation, pads, rest = _split_depth_attrs(x, filter, attrs)
    (n, c, depth, *plane), (outputs, inputs, kernel, h, w) = x.shape, filter.shape
    count = _output_size(depth + sum(pads), stride, kernel, dilation)
    planes = window_taps(count, stride, kernel, dilation) - pads[0]
    stacked = unfold(x, 2, np.where((planes >= 0) & (planes < depth), planes, depth), 0)
    stacked = stacked.transpose(0, 2, 1, 3, 4, 5).reshape(n * count, c * kernel, *plane)
    out = op("conv2d", stacked, filter.reshape(outputs, inputs * kernel, h, w), **rest)
    out = out.reshape(n, count, *out.shape[1:]).transpose(0, 2, 1, 3, 4)
    return from_channels_first(out, attrs["data_format"])


@entry("conv3d_transpose", **_CONV_ATTRS, output_padding=None, output_size=None)
def _conv3d_transpose(x: Tensor, filter: Tensor, **attrs: Any) -> Tensor:
    x = channels_first(x, attrs["data_format"])
    stride, dilation, pads, rest = _split_depth_attrs(x, filter, attrs)
    extra, size = attrs["output_padding"], attrs["output_size"]
    span = dilation * (filter.shape[2] - 1) + 1
    depth = size[0] if size else (x.shape[2] - 1) * stride + span - sum(pads) + sum(extra[:1])
    rest |= {"output_padding": extra[1:], "output_size": size[1:]}
    of_planes = functools.partial(op, "conv2d_transpose", **rest)
    out = conv_transpose_by_depth(x, filter, of_planes, depth, stride, dilation, pads[0])
    return from_channels_first(out, attrs["data_format"])


# Pooling


def _fill_empty_windows(y: Tensor, x: Tensor, attrs: dict[str, Any]) -> Tensor:
    """Where a window holds no pixel, Paddle leaves the lowest float32, or may divide 0 by 0."""
    if attrs.get("adaptive") or attrs.get("global_pooling"):
        return y
    kernel, strides, is_max = attrs["kernel_size"], attrs["strides"], attrs["pooling_type"] == "max"
    first = 1 if attrs["data_format"][-1] == "C" else 2
    sizes = x.shape[first : first + len(kernel)]
    pads = _resolve_paddings(sizes, kernel, strides, attrs["paddings"], attrs["padding_algorithm"])
    axes = zip(sizes, kernel, strides, pads[::2], strict=True)
    for axis, (size, taps, stride, before) in enumerate(axes, first):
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
    attrs["kernel_size"] = kernel_size
    return _fill_empty_windows(op("pool2d", x, **attrs), x, attrs)


@entry("pool3d", **_POOL_ATTRS, kernel_size=None)
def _pool3d(x: Tensor, **attrs: Any) -> Tensor:
    return _fill_empty_windows(_pool_in_two_passes(x, **attrs), x, attrs)


def _pool_in_two_passes(x: Tensor, **attrs: Any) -> Tensor:
    """Pool over height and width, and then over depth. Both maximum and mean are separable."""
    layout, kernel, strides = map(attrs.pop, ("data_format", "kernel_size", "strides"))
    dtype, x = x.dtype, channels_first(x, layout)
    x = widened(x) if attrs["pooling_type"] == "avg" else x
    n, c, depth, h, w = x.shape
    pads = _resolve_paddings(
        x.shape[2:], kernel, strides, attrs.pop("paddings"), attrs.pop("padding_algorithm")
    )
    x = x.reshape(n, c * depth, h, w)
    x = op("pool2d", x, kernel_size=kernel[1:], strides=strides[1:], paddings=pads[2:], **attrs)
    plane, size = x.shape[2:], math.prod(x.shape[2:])
    if attrs.pop("global_pooling"):
        kernel, pads, attrs["adaptive"] = [depth], [0, 0], False
    window = [kernel[0], size if attrs["adaptive"] else 1]
    x = x.reshape(n, c, depth, size)
    attrs |= {"kernel_size": window, "strides": [strides[0], 1], "paddings": [*pads[:2], 0, 0]}
    x = op("pool2d", x, **attrs)
    return from_channels_first(x.reshape(*x.shape[:3], *plane).astype(dtype), layout)


@entry(
    "lp_pool2d",
    **_PADDING_ATTRS,
    pooling_type=["lp"],
    global_pooling=[False],
    adaptive=[False],
    exclusive=None,  # nothing is divided by a count
)
@in_compute_dtype
def _lp_pool2d(
    x: Tensor,
    *,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    ceil_mode: bool,
    data_format: str,
    padding_algorithm: str,
    norm_type: float,
) -> Tensor:
    x = channels_first(x, data_format)
    pads = _resolve_paddings(x.shape[2:], kernel_size, strides, paddings, padding_algorithm)
    if norm_type == math.inf:  # Paddle takes the maximum of x, not of |x|
        attrs = {"strides": strides, "paddings": pads, "ceil_mode": ceil_mode}
        plain = {"pooling_type": "max", "data_format": "NCHW", "padding_algorithm": "EXPLICIT"}
        return from_channels_first(_pool2d(x, kernel_size, **attrs, **plain), data_format)
    # Each window has a scale of its own, so they are gathered. The padding's power is 0.
    ends = [pad + ceil_mode * (s - 1) for pad, s in zip(pads[1::2], strides, strict=True)]
    pairs, fill = list(zip(pads[::2], ends, strict=True)), 0 if norm_type > 0 else math.inf
    windows = patches(x, kernel_size, strides, (1, 1), pairs, fill)
    require(min(windows.shape[3:]), f"kernel_size {kernel_size} does not fit in {x.shape}.")
    return from_channels_first(root_of_powers(windows, norm_type, [2], False), data_format)


def _max_with_index(x: Tensor, windows: list[tuple[Table, Table]]) -> tuple[Tensor, Tensor]:
    """Return the maximum and its flat index over the windows [start, end) of each spatial axis.

    The last axis is reduced first, so that a tie goes to the first element in row-major order.
    """
    index, step = x.constant(np.zeros((), np.int64)), 1
    for axis, (starts, ends) in reversed(list(enumerate(windows, 2))):
        size = x.shape[axis]
        starts, ends = starts.clip(0), ends.clip(None, size)
        require((starts < ends).all(), "a window holds only padding.")
        offsets = window_taps(len(starts), 1, int((ends - starts).max()), 1)[0]
        taps = np.minimum(starts[:, None] + offsets, ends[:, None] - 1)
        values = x.take(taps, axis)
        chosen = values.argmax(axis + 1) + on_axis(starts, axis, x.ndim)
        if index.ndim:
            index = op("take_along_axis", index, chosen, axis=axis)
        x, index, step = values.max(axis + 1), index + chosen * step, step * size
    return x, index.astype("int32")


@entry("max_pool2d_with_index max_pool3d_with_index", global_pooling=[False])
def _max_pool_with_index(
    x: Tensor,
    *,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    adaptive: bool,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    windows = []
    for size, k, stride, pad in zip(x.shape[2:], kernel_size, strides, paddings, strict=True):
        if adaptive:
            windows.append((positions(k) * size // k, -(-(positions(k) + 1) * size // k)))
        else:
            starts = (
                positions(_output_size(size + 2 * pad, stride, k, ceil=ceil_mode)) * stride - pad
            )
            windows.append((starts, starts + k))
    return _max_with_index(x, windows)


@entry("fractional_max_pool2d fractional_max_pool3d", return_mask=None)
def _fractional_max_pool(
    x: Tensor, *, output_size: list[int], kernel_size: list[int], random_u: float
) -> tuple[Tensor, Tensor]:
    if not 0 < random_u < 1:
        raise NotFoundError(
            f"random_u={random_u} draws new windows at each call; fix it in (0, 1)."
        )
    windows = []
    for size, count, k in zip(x.shape[2:], output_size, kernel_size, strict=True):
        # Graham's pseudo-random sequence, in float32 as in Paddle, since it is truncated.
        alpha, u = np.float32(size - k) / np.float32(count - (k > 0)), np.float32(random_u)
        if not k:
            base = size // count
            u *= min((base + 2) / alpha - 1, (size + 1 - base) / alpha - (count - 1))
        edges = ((positions(count + 1).astype(np.float32) + u) * alpha).astype(np.int64)
        edges -= edges[0]
        windows.append((edges[:-1], edges[:-1] + k if k else edges[1:]))
    return _max_with_index(x, windows)


def _unpool(x: Tensor, index: Tensor, size: Sequence[int]) -> Tensor:
    """Windows that overlap can name one place twice. As in Paddle, the last value stays."""
    planes, area = math.prod(x.shape[:2]), math.prod(size)
    plane = constant(tracer_of(x), positions(planes)[:, None])
    flat = flat_index(plane, [index.reshape(planes, math.prod(x.shape[2:]))], [area])
    values = x.reshape(flat.shape).where(is_last_write(flat, planes * area), 0)
    out = op("scatter_add", x.full(0, (planes * area,)), flat, values, axis=0)
    return out.reshape(*x.shape[:2], *size)


# The windows are already in the indices and the output's size.
@entry("unpool", data_format=["NCHW"], ksize=None, strides=None, padding=None)
def _unpool2d(x: Tensor, index: Tensor, size: Ints) -> Tensor:
    return _unpool(x, index, size)


@entry("unpool3d", data_format=["NCDHW"], ksize=None, strides=None, paddings=None)
def _unpool3d(x: Tensor, index: Tensor, *, output_size: Any) -> Tensor:
    return _unpool(x, index, output_size)


# Patches. Their paddings are top, left, bottom, right.


def _patch_taps(sizes: Any, kernel_sizes: Any, strides: Any, dilations: Any) -> list[Table]:
    each = zip(sizes, strides, kernel_sizes, dilations, strict=True)
    return [window_taps(_output_size(size, *window), *window).T for size, *window in each]


@entry("unfold")
def _unfold(x: Tensor, *, kernel_sizes: Any, strides: Any, paddings: Any, dilations: Any) -> Tensor:
    top, left, bottom, right = paddings
    x = op("pad", x, paddings=[0, 0, 0, 0, top, bottom, left, right])
    rows, columns = _patch_taps(x.shape[2:], kernel_sizes, strides, dilations)
    x = x.take(columns, 3).take(rows, 2).transpose(0, 1, 2, 4, 3, 5)
    return x.reshape(len(x), math.prod(x.shape[1:4]), math.prod(x.shape[4:]))


@entry("fold")
def _fold(
    x: Tensor, *, output_sizes: Any, kernel_sizes: Any, strides: Any, paddings: Any, dilations: Any
) -> Tensor:
    top, left, bottom, right = paddings
    if (top, left) != (bottom, right):  # Paddle counts the patches as if they were even
        raise NotFoundError(f"uneven paddings={paddings} are not supported.")
    h, w = output_sizes[0] + top + bottom, output_sizes[1] + left + right
    rows, columns = _patch_taps((h, w), kernel_sizes, strides, dilations)
    n, c = len(x), x.shape[1] // math.prod(kernel_sizes)
    x = x.reshape(n, c, *kernel_sizes, rows.shape[1], columns.shape[1]).transpose(0, 1, 2, 4, 3, 5)
    x = op("scatter_add", x.full(0, (n, c, *rows.shape, w)), columns, x, axis=4)
    x = op("scatter_add", x.full(0, (n, c, h, w)), rows, x, axis=2)
    return x[:, :, top : h - bottom, left : w - right]
