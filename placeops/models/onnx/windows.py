"""Convolution and pooling. The 1-D forms use our 2-D ops, and most higher ones use im2col."""

import functools
import math
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from placeops.opdefs.common.windows import Pads, patches
from placeops.program import Tensor
from placeops.registry import NotFoundError, Shape, is_symbolic, require

from ..lowering.common import (
    on_axis,
    op,
    positions,
    require_float,
    require_table,
    same_padding,
    window_taps,
)
from ..lowering.formulas import conv_transpose_by_depth, widened
from ..lowering.movement import padded
from ..lowering.table import Call, Flag
from .entries import entry

_AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class _Window(NamedTuple):
    """A sliding window. The fields are in the order of the arguments of `patches`."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Pads

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def attrs_2d(self) -> dict[str, Any]:
        """Return the strides and paddings as our 2-D ops take them."""
        return {
            "strides": (1, *self.strides)[-2:],
            "paddings": [n for pair in [(0, 0), *self.pads][-2:] for n in pair],
        }


def _split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def _window(
    x: Tensor, kernel: Shape, strides: Shape, dilations: Shape, pads: Shape, auto_pad: str
) -> _Window:
    rank = x.ndim - 2
    require(rank > 0, f"the input must have rank 3 or more, got {x.shape}.")
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    for name, values in {
        "kernel_shape": kernel,
        "strides": strides,
        "dilations": dilations,
    }.items():
        require(
            len(values) == rank and min(values) > 0,
            f"{name} must be {rank} positive numbers, got {list(values)}.",
        )
    require(auto_pad == "NOTSET" or not any(pads), f"pads cannot go with auto_pad={auto_pad}.")
    pads = pads or (0,) * 2 * rank
    require(
        len(pads) == 2 * rank and min(pads) >= 0,
        f"pads must be {2 * rank} numbers from 0, got {list(pads)}.",
    )
    window = _Window(kernel, strides, dilations, list(zip(pads[:rank], pads[rank:], strict=True)))
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], strides, window.spans, strict=True)
        totals = (same_padding(*axis) for axis in axes)
        return window._replace(pads=[_split_padding(total, auto_pad) for total in totals])
    return window


def _as_nchw(x: Tensor) -> Tensor:
    return x[:, :, None] if x.ndim == 3 else x


def _kernel_shape(w: Tensor, kernel_shape: Shape) -> Shape:
    require(
        kernel_shape in ((), w.shape[2:]),
        f"kernel_shape {list(kernel_shape)} is not that of the weight {w.shape}.",
    )
    return w.shape[2:]


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    require(bias.shape == y.shape[1:2], f"B must have shape {y.shape[1:2]}, got {bias.shape}.")
    return y + bias.reshape(len(bias), *[1] * (y.ndim - 2))


def _conv(x: Tensor, w: Tensor, window: _Window, groups: int) -> Tensor:
    if x.ndim <= 4:
        attrs = window.attrs_2d() | {"dilations": (1, *window.dilations)[-2:], "groups": groups}
        y = op("conv2d", _as_nchw(x), _as_nchw(w), **attrs)
        return y[:, :, 0] if x.ndim == 3 else y
    columns = patches(x, *window, 0)
    n, out, depth = x.shape[0], columns.shape[3:], math.prod(w.shape[1:])
    y = w.reshape(groups, -1, depth) @ columns.reshape(n, groups, depth, math.prod(out))
    return y.reshape(n, len(w), *out)


@entry("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Tensor:
    window = _window(x, _kernel_shape(w, kernel_shape), strides, dilations, pads, auto_pad)
    return _add_bias(_conv(x, w, window, group), bias)


def _conv_transpose(x: Tensor, w: Tensor, window: _Window, groups: int) -> Tensor:
    """Here a pad crops the output, and a negative one extends it with zeros."""
    if x.ndim <= 4:
        # An axis that is extended is cropped afterwards, since the crop alone may leave nothing.
        inner = window._replace(pads=[(0, 0) if min(pair) < 0 else pair for pair in window.pads])
        attrs = inner.attrs_2d() | {"dilations": (1, *window.dilations)[-2:], "groups": groups}
        y = op("conv2d_transpose", _as_nchw(x), _as_nchw(w), **attrs)
        outer = [(-a, -b) if min(a, b) < 0 else (0, 0) for a, b in window.pads]
        return padded(y[:, :, 0] if x.ndim == 3 else y, outer)
    stride, dilation, (before, after) = window.strides[0], window.dilations[0], window.pads[0]
    size = (x.shape[2] - 1) * stride + window.spans[0] - before - after
    rest = _Window._make(each[1:] for each in window)
    of_planes = functools.partial(_conv_transpose, window=rest, groups=groups)
    return conv_transpose_by_depth(x, w, of_planes, size, stride, dilation, before)


@entry("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    output_padding: Shape = (),
    output_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Tensor:
    window = _window(x, _kernel_shape(w, kernel_shape), strides, dilations, pads, auto_pad)
    sizes, crops = x.shape[2:], []
    extras = output_padding or (0,) * len(sizes)
    require(
        len(extras) == len(sizes) and min(extras) >= 0 and len(output_shape) in (0, len(sizes)),
        f"output_padding and output_shape must each be {len(sizes)} numbers from 0.",
    )
    for k, (size, stride, extra) in enumerate(zip(sizes, window.strides, extras, strict=True)):
        before, after = window.pads[k]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[k] if output_shape else size * stride
            total = (size - 1) * stride + window.spans[k] + extra - wanted
            before, after = _split_padding(total, auto_pad) if total > 0 else (0, total)
        crops.append((before, after - extra))
    return _add_bias(_conv_transpose(x, w, window._replace(pads=crops), group), bias)


def _apply_ceil_mode(x: Tensor, window: _Window, ceil_mode: int) -> tuple[Shape, _Window]:
    """Return the output's sizes, and a window padded so as to give them without ceil_mode."""
    out, pads = [], []
    for n, span, stride, (a, b) in zip(
        x.shape[2:], window.spans, window.strides, window.pads, strict=True
    ):
        # With ceil_mode the last window may overhang, unless it starts in the padding.
        end = min(b + stride, max(span, b)) - 1 if ceil_mode else b
        last = (n + a + end - span) // stride
        require(last >= 0, f"a window of {span} does not fit in {n} with pads of {a} and {b}.")
        out.append(last + 1)
        # How much of it is read depends on n % stride.
        pads.append((a, end if is_symbolic(n) else max(last * stride + span - n - a, 0)))
    return tuple(out), window._replace(pads=pads)


def _fits_pool2d(x: Tensor, window: _Window) -> bool:
    has_input = all(max(pair) < k for pair, k in zip(window.pads, window.kernel, strict=True))
    return x.ndim <= 4 and max(window.dilations) == 1 and has_input


def _pool2d(x: Tensor, window: _Window, **attrs: Any) -> Tensor:
    attrs |= window.attrs_2d()
    y = op("pool2d", _as_nchw(x), kernel_size=(1, *window.kernel)[-2:], **attrs)
    return y[:, :, 0] if x.ndim == 3 else y


def _taps(window: _Window, out: Shape, axis: int) -> Any:
    """Return the [kernel, out] positions in x that the windows read along one spatial axis."""
    taps = window_taps(out[axis], window.strides[axis], window.kernel[axis], window.dilations[axis])
    return taps.T - window.pads[axis][0]


@entry("AveragePool")
def average_pool(
    x: Tensor,
    *,
    call: Call,
    kernel_shape: Shape,
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Tensor:
    stated = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    out, window = _apply_ceil_mode(x, stated, ceil_mode)
    # What ceil_mode adds beyond the stated padding is never counted.
    overhangs = any(ours[1] > its[1] for ours, its in zip(window.pads, stated.pads, strict=True))
    if overhangs and count_include_pad and max(window.dilations) > 1:
        raise NotFoundError(
            "dilations with ceil_mode and count_include_pad are not implemented where a window "
            "passes the padding: ONNX's tests and onnxruntime divide by different counts there."
        )
    counts_pads = bool(count_include_pad) and any(map(any, stated.pads))
    # pool2d, as Paddle's, counts as much padding at the end as there is at the start.
    pairs = zip(stated.pads, window.pads, strict=True)
    is_uneven = any(min(a, read) != min(b, read) for (a, b), (_, read) in pairs)
    if _fits_pool2d(x, window) and not (counts_pads and is_uneven):
        return _pool2d(x, window, pooling_type="avg", exclusive=not counts_pads)
    total = widened(patches(x, *window, 0)).sum(2)
    for axis, size in enumerate(x.shape[2:]):
        before, after = stated.pads[axis] if counts_pads else (0, 0)
        taps = _taps(window, out, axis)
        counts = ((-before <= taps) & (taps < size + after)).sum(0)
        total = total / on_axis(call.constant(counts, total.dtype), axis + 2, x.ndim)
    return total.astype(x.dtype)


@entry("MaxPool")
def max_pool(
    x: Tensor,
    *,
    call: Call,
    kernel_shape: Shape,
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Shape = (),
    pads: Shape = (),
    storage_order: Flag = 0,
    strides: Shape = (),
) -> tuple[Tensor, ...]:
    require_float(x)
    stated = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    out, window = _apply_ceil_mode(x, stated, ceil_mode)
    if _fits_pool2d(x, window) and not call.has_output(1):
        return (_pool2d(x, window, pooling_type="max"),)
    windows = patches(x, *window, -math.inf)
    if not call.has_output(1):
        return (windows.max(2),)
    sizes, rank = x.shape[2:], x.ndim - 2
    require_table(math.prod(windows.shape[2:]))
    flat, inside = np.zeros((), np.int64), np.array(True)
    for axis, size in enumerate(sizes):
        others = [k for k in range(2 * rank) if k % rank != axis]
        taps = np.expand_dims(_taps(window, out, axis), others)
        flat = flat + taps * math.prod(sizes[:axis] if storage_order else sizes[axis + 1 :])
        inside = inside & (taps >= 0) & (taps < size)
    flat, inside = (each.reshape(1, 1, -1, *out) for each in (flat, inside))
    # Padding ties with a window of -inf, so the first element that is inside stands in for it.
    flat = np.where(inside, flat, np.take_along_axis(flat, inside.argmax(2, keepdims=True), 2))
    table = call.constant(flat).broadcast_to(windows.shape)
    found = op("take_along_axis", table, windows.argmax(2, keepdims=True), axis=2)[:, :, 0]
    planes = positions(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * rank)
    return windows.max(2), found + call.constant(planes * math.prod(sizes))


@entry("GlobalAveragePool GlobalMaxPool")
def global_pool(x: Tensor, *, call: Call) -> Tensor:
    reduce = x.max if call.node.kind == "GlobalMaxPool" else x.mean
    return reduce(range(2, x.ndim), keepdims=True) if x.ndim > 2 else x
