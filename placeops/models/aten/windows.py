"""Convolution, pooling and resizing, with their backward operators."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from placeops.opdefs.common.windows import Window
from placeops.program import Tensor

from ..lowering import pooling
from ..lowering.common import op, positions
from ..lowering.convolution import conv, conv_transpose, with_bias
from ..lowering.formulas import widened
from ..lowering.gradients import gradients
from ..lowering.resizing import Resized, resample
from ..lowering.table import Call
from ..lowering.windows import sliding, taps_of
from .entries import Unread, entry

Sizes = Sequence[int]


def _per_axis(values: Sizes, rank: int) -> list[int]:
    return list(values) * (rank if len(values) == 1 else 1)


def _windows(sizes: Sizes, kernel: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes) -> Any:
    kernel, stride, pad, dilation = (
        _per_axis(each, len(sizes)) for each in (kernel, stride, pad, dilation)
    )
    return sliding(sizes, kernel, stride, dilation, [(n, n) for n in pad])


@entry("convolution")
def _convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    windows = _windows(x.shape[2:], w.shape[2:], stride, padding, dilation)
    if not transposed:
        return with_bias(conv(x, w, windows, groups), bias)
    pairs = zip(windows, _per_axis(output_padding, len(windows)), strict=True)
    windows = [each._replace(after=each.after - extra) for each, extra in pairs]
    return with_bias(conv_transpose(x, w, windows, groups), bias)


@entry("convolution_backward")
def _convolution_backward(grad: Tensor, x: Tensor, w: Tensor, _: Any, *arguments: Any) -> Any:
    found = gradients(lambda x, w: _convolution(x, w, None, *arguments[:-1]), [x, w], grad)
    return *found, grad.sum([0, *range(2, grad.ndim)])


# Pools. An image may come with no batch axis.


def _batched(rank: int, pool: Callable[..., Any], x: Tensor, *rest: Any, **attrs: Any) -> Any:
    if x.ndim == rank + 2:
        return pool(x, *rest, **attrs)
    made = pool(x[None], *rest, **attrs)
    return tuple(each[0] for each in made) if isinstance(made, tuple) else made[0]


def _pool_windows(
    x: Tensor, kernel: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[Window]:
    windows = _windows(x.shape[2:], kernel, stride or kernel, pad, dilation)
    return [pooling.ceiled(each) if ceil_mode else each for each in windows]


def _with_indices(x: Tensor, taps: Sequence[pooling.Taps]) -> tuple[Tensor, Tensor]:
    return pooling.max_with_index(x, taps, [math.prod(x.shape[k + 1 :]) for k in range(2, x.ndim)])


def _max_pool(x: Tensor, *arguments: Any, has_indices: bool = False) -> Any:
    windows = _pool_windows(x, *arguments)
    if has_indices:
        return _with_indices(x, list(map(taps_of, windows)))
    return pooling.max_pool(x, windows)


def _average_pool(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    pad: Sizes,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    windows = _pool_windows(x, kernel, stride, pad, [1], ceil_mode)
    if divisor is None:
        counted = [(each.before, each.before) for each in windows] if counts_padding else None
        return pooling.average_pool(x, windows, counted)
    means = pooling.average_pool(x, windows, [(each.before, each.after) for each in windows])
    return means * (math.prod(each.kernel for each in windows) / divisor)


def _adaptive_average_pool(x: Tensor, sizes: Sizes) -> Tensor:
    if x.ndim == 4:
        return op("pool2d", x, kernel_size=sizes, pooling_type="avg", adaptive=True)
    return pooling.adaptive_pool(x, sizes, "avg")


def _adaptive_max_pool(x: Tensor, sizes: Sizes) -> tuple[Tensor, Tensor]:
    return _with_indices(x, list(map(pooling.adaptive_taps, x.shape[2:], sizes)))


def _register_pools(rank: int) -> None:
    def forward(pool: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, *arguments: _batched(rank, pool, x, *arguments)

    def backward(pool: Callable[..., Any], grad: Tensor, x: Tensor, *arguments: Any) -> Any:
        return gradients(lambda x: _batched(rank, pool, x, *arguments), [x], grad)

    @entry(f"max_pool{rank}d_with_indices")
    def _(x: Tensor, *arguments: Any, call: Call) -> Any:
        return _batched(rank, _max_pool, x, *arguments, has_indices=call.has_output(1))

    @entry(f"max_pool{rank}d_with_indices_backward")
    def _(
        grad: Tensor, x: Tensor, k: Any, stride: Any, pad: Any, gap: Any, ceil: bool, at: Unread
    ) -> Any:
        if max(gap) == 1:
            return backward(_max_pool, grad, x, k, stride, pad, gap, ceil)
        # Only through the positions does all of a tie's gradient go to its first element.
        found = _batched(rank, _max_pool, x, k, stride, pad, gap, ceil, has_indices=True)[1]
        return _scattered(rank, grad, x, found)

    entry(f"avg_pool{rank}d")(forward(_average_pool))
    entry(f"avg_pool{rank}d_backward")(functools.partial(backward, _average_pool))
    entry(f"_adaptive_avg_pool{rank}d")(forward(_adaptive_average_pool))
    entry(f"_adaptive_avg_pool{rank}d_backward")(
        lambda grad, x: backward(_adaptive_average_pool, grad, x, grad.shape[-rank:])
    )
    entry(f"adaptive_max_pool{rank}d")(forward(_adaptive_max_pool))
    entry(f"adaptive_max_pool{rank}d_backward")(functools.partial(_scattered, rank))


def _scattered(rank: int, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    """Add each gradient at its index in its own plane."""
    planes, size, count = map(math.prod, (x.shape[:-rank], x.shape[-rank:], grad.shape[-rank:]))
    at, values = indices.reshape(planes, count), grad.reshape(planes, count)
    total = op("put_along_axis", x.full(0, (planes, size)), at, values, axis=1, reduce="add")
    return total.reshape(x.shape)


_register_pools(2)
_register_pools(3)


# Resizing. Other modes and ranks are torch's decompositions into gathers.


def _nearest(x: Tensor, sizes: Sizes, *scales: float | None) -> Tensor:
    pairs = list(zip(x.shape[2:], sizes, scales, strict=True))
    if all(out % size == 0 and scale in (None, out // size) for size, out, scale in pairs):
        return op("nearest_interp", x, out_h=sizes[0], out_w=sizes[1], align_corners=False)
    for axis, (size, out, scale) in enumerate(pairs, 2):  # torch rounds its positions in float32
        step = np.float32(1 / scale) if scale else np.float32(size) / np.float32(out)
        step = np.float32(size / out) if out in (size, 2 * size) else step
        at = (positions(out).astype(np.float32) * step).astype(np.int64)
        x = x.take(np.minimum(at, int(size) - 1), axis)
    return x


def _bilinear(x: Tensor, sizes: Sizes, align_corners: bool, *scales: float | None) -> Tensor:
    pairs = list(zip(x.shape[2:], sizes, scales, strict=True))
    if align_corners or all(out > 1 and scale in (None, out / size) for size, out, scale in pairs):
        attrs = {"out_h": sizes[0], "out_w": sizes[1], "align_mode": 0}
        return op("bilinear_interp", x, align_corners=align_corners, **attrs)
    y = widened(x)
    for axis, (size, out, scale) in enumerate(pairs, 2):
        axis_scale = scale if scale and out != size else out / size
        y = resample(y, axis, Resized(int(size), int(out), axis_scale).sources("half_pixel"))
    return y


def _resize_backward(resize: Any, grad: Tensor, sizes: Sizes, shape: Sizes, *rest: Any) -> Any:
    return gradients(lambda x: resize(x, sizes, *rest), [grad.full(0, tuple(shape))], grad)


entry("upsample_nearest2d")(_nearest)
entry("upsample_nearest2d_backward")(functools.partial(_resize_backward, _nearest))
entry("upsample_bilinear2d")(_bilinear)
entry("upsample_bilinear2d_backward")(functools.partial(_resize_backward, _bilinear))


def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    attrs = {"mode": modes[mode], "padding_mode": paddings[padding]}
    return op("grid_sample", x, grid, align_corners=align_corners, **attrs)


@entry("grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid_sample_backward(grad: Tensor, x: Tensor, grid: Tensor, *arguments: Any) -> Any:
    return gradients(lambda x, grid: _grid_sample(x, grid, *arguments[:3]), [x, grid], grad)


entry("grid_sampler_2d grid_sampler_3d")(_grid_sample)
