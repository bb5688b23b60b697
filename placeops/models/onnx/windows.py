"""Convolution and pooling."""

import math
from typing import Any

from placeops.opdefs.common.windows import Window
from placeops.program import Tensor
from placeops.registry import NotFoundError, Shape, require

from ..lowering import pooling
from ..lowering.convolution import conv, conv_transpose, with_bias
from ..lowering.formulas import norm
from ..lowering.table import Call, Flag, Ints
from ..lowering.windows import col2im, same, sliding, taps_of, with_total_padding
from .entries import entry

WINDOW_ATTRS: dict[str, Any] = dict.fromkeys(["kernel_shape", "strides", "dilations", "pads"])
WINDOW_ATTRS["auto_pad"] = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"


def windows_of(
    sizes: Shape,
    w: Tensor | None = None,
    *,
    kernel_shape: Shape = (),
    strides: Shape = (),
    dilations: Shape = (),
    pads: Shape = (),
    auto_pad: str = "NOTSET",
) -> list[Window]:
    """ONNX lists the pads before all axes, and then those after."""
    if w is not None:
        problem = f"kernel_shape {list(kernel_shape)} is not that of the weight {w.shape}."
        require(kernel_shape in ((), w.shape[2:]), problem)
    require(auto_pad == "NOTSET" or not any(pads), f"pads cannot go with auto_pad={auto_pad}.")
    require(len(pads) in (0, 2 * len(sizes)), f"pads must be {2 * len(sizes)} numbers from 0.")
    pairs = list(zip(pads[: len(sizes)], pads[len(sizes) :], strict=True))
    found = sliding(sizes, kernel_shape if w is None else w.shape[2:], strides, dilations, pairs)
    if auto_pad.startswith("SAME"):
        return [same(each, more_after=auto_pad == "SAME_UPPER") for each in found]
    return found


@entry("Conv", **WINDOW_ATTRS)
def _conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any
) -> Tensor:
    return with_bias(conv(x, w, windows_of(x.shape[2:], w, **attrs), group), bias)


@entry("ConvTranspose", **WINDOW_ATTRS)
def _conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Shape = (),
    output_shape: Shape = (),
    **attrs: Any,
) -> Tensor:
    is_same, rank, windows = auto_pad.startswith("SAME"), x.ndim - 2, []
    stated = windows_of(x.shape[2:], w, auto_pad="VALID" if is_same else auto_pad, **attrs)
    extras = output_padding or (0,) * rank
    require(
        len(extras) == rank and min(extras) >= 0 and len(output_shape) in (0, rank),
        f"output_padding and output_shape must each be {rank} numbers from 0.",
    )
    for k, (each, extra) in enumerate(zip(stated, extras, strict=True)):
        if output_shape or is_same:
            wanted = output_shape[k] if output_shape else each.size * each.stride
            total = (each.size - 1) * each.stride + each.span + extra - wanted
            each = with_total_padding(each, max(total, 0), more_after=auto_pad == "SAME_UPPER")
            extra -= min(total, 0)
        windows.append(each._replace(after=each.after - extra))
    return with_bias(conv_transpose(x, w, windows, group), bias)


def _pool_windows(x: Tensor, ceil_mode: int, attrs: dict[str, Any]) -> list[Window]:
    windows = windows_of(x.shape[2:], **attrs)
    return [pooling.overhanging(pooling.ceiled(each) if ceil_mode else each) for each in windows]


@entry("AveragePool", **WINDOW_ATTRS)
def _average_pool(
    x: Tensor, *, ceil_mode: Flag = 0, count_include_pad: Flag = 0, **attrs: Any
) -> Tensor:
    stated, windows = windows_of(x.shape[2:], **attrs), _pool_windows(x, ceil_mode, attrs)
    is_disputed = count_include_pad and any(each.dilation > 1 for each in stated)
    if is_disputed and [x.out_size for x in stated] != [x.out_size for x in windows]:
        raise NotFoundError(
            "dilations with ceil_mode and count_include_pad are not implemented where a window "
            "passes the padding: ONNX's tests and onnxruntime divide by different counts there."
        )
    counted = [(each.before, each.after) for each in stated] if count_include_pad else None
    return pooling.average_pool(x, windows, counted)


@entry("MaxPool", **WINDOW_ATTRS)
def _max_pool(
    x: Tensor, *, call: Call, ceil_mode: Flag = 0, storage_order: Flag = 0, **attrs: Any
) -> Any:
    windows, sizes = _pool_windows(x, ceil_mode, attrs), x.shape[2:]
    if not call.has_output(1):
        return pooling.max_pool(x, windows)
    steps = [math.prod(sizes[:k] if storage_order else sizes[k + 1 :]) for k in range(len(sizes))]
    y, index = pooling.max_with_index(x, list(map(taps_of, windows)), steps)
    return y, index + pooling.plane_offsets(x, math.prod(sizes))


@entry("LpPool", **WINDOW_ATTRS)
def _lp_pool(x: Tensor, *, ceil_mode: Flag = 0, p: int = 2, **attrs: Any) -> Tensor:
    return pooling.lp_pool(abs(x), _pool_windows(x, ceil_mode, attrs), p)


@entry("MaxUnpool", **WINDOW_ATTRS)
def _max_unpool(x: Tensor, index: Tensor, output_shape: Ints = (), **attrs: Any) -> Tensor:
    """The indices count through the whole batch."""
    axes = windows_of(x.shape[2:], **attrs)
    sizes = output_shape[2:] or [
        (w.size - 1) * w.stride + w.span - w.before - w.after for w in axes
    ]
    total = math.prod([*x.shape[:2], *sizes])
    flat = pooling.unpool(x.reshape(1, 1, x.size), index, [total])
    return flat.reshape(*x.shape[:2], *sizes)


@entry("Col2Im", **WINDOW_ATTRS)
def _col2im(x: Tensor, image_shape: Ints, block_shape: Ints, **attrs: Any) -> Tensor:
    return col2im(x, windows_of(tuple(image_shape), kernel_shape=tuple(block_shape), **attrs))


entry("GlobalAveragePool")(lambda x: x.mean(range(2, x.ndim), keepdims=True) if x.ndim > 2 else x)
entry("GlobalMaxPool")(lambda x: x.max(range(2, x.ndim), keepdims=True) if x.ndim > 2 else x)
entry("GlobalLpPool")(lambda x, *, p=2: norm(x, p, range(2, x.ndim), True))
