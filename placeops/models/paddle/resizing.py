"""Interpolation. It is separable, so the 1-D and 3-D forms are made of our 2-D ops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import require

from .entries import LAYOUTS, Floats, Ints, along, channels_first, entry, in_layout, op, positions


def _planar(name: str, x: Tensor, sizes: list[int], scales: list[float], **attrs: Any) -> Tensor:
    """On the last two axes, by `scales` if there are any."""
    if scales:
        return op(name, x, scale=scales, **attrs)
    return op(name, x, out_h=sizes[0], out_w=sizes[1], **attrs)


def _by_planes(name: str, x: Tensor, sizes: list[int], scales: list[float], **attrs: Any) -> Tensor:
    if x.ndim == 4:
        return _planar(name, x, sizes, scales, **attrs)
    n, c, length, *plane = x.shape
    if plane:
        x = _planar(name, x.reshape(n, c * length, *plane), sizes[1:], scales[1:], **attrs)
    area = math.prod(sizes[1:])
    x = x.reshape(n, c, length, area)
    return _planar(name, x, [sizes[0], area], scales and [scales[0], 1], **attrs).reshape(
        n, c, *sizes
    )


def _bicubic(
    x: Tensor, sizes: list[int], scales: list[float], *, align_corners: bool, align_mode: int
) -> Tensor:
    """Keys's kernel with a = -0.75. align_mode is for the linear forms alone."""
    for axis, size in enumerate(sizes, 2):
        length, out = x.shape[axis], positions(size)
        if align_corners:
            source = out * (length - 1) / max(size - 1, 1)
        else:
            ratio = 1 / scales[axis - 2] if scales else length / size
            source = (out + 0.5) * (ratio if size > 1 else 0) - 0.5
        terms = []
        for tap in np.floor(source).astype(np.int64) + np.arange(-1, 3)[:, None]:
            d = abs(source - tap)
            weight = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
            weight = along(weight.astype(x.dtype), axis, x.ndim)
            terms.append(x.take(tap.clip(0, length - 1), axis) * weight)
        x = sum(terms[1:], terms[0])
    return x


def _interpolation(method: str, resize: Callable[..., Tensor]) -> None:
    @entry(f"{method}_interp", interp_method=[method], data_format=LAYOUTS, align_mode=[0, 1])
    def interpolate(
        x: Tensor,
        out_size: Ints,
        size_list: Ints,
        scale_tensor: Floats,
        *,
        data_format: str,
        out_d: int,
        out_h: int,
        out_w: int,
        scale: list[float],
        align_corners: bool,
        align_mode: int,
    ) -> Tensor:
        x = channels_first(x, data_format)
        rank, sizes = x.ndim - 2, size_list or out_size
        require(1 <= rank <= 3, f"it takes 1 to 3 spatial axes, got {x.shape}.")
        scales = [] if sizes else scale_tensor or scale
        scales = scales * rank if len(scales) == 1 else scales
        if scales:
            pairs = zip(x.shape[2:], scales, strict=True)
            sizes = [int(np.float32(size) * np.float32(factor)) for size, factor in pairs]
        sizes = sizes or [out_d, out_h, out_w][-rank:]
        require(len(sizes) == rank and min(sizes) > 0, f"{x.shape} cannot be resized to {sizes}.")
        if tuple(sizes) != x.shape[2:]:
            x = resize(x, sizes, scales, align_corners=align_corners, align_mode=align_mode)
        return in_layout(x, data_format)


_interpolation("nearest", functools.partial(_by_planes, "nearest_interp"))
_interpolation("bicubic", _bicubic)
for _method in ("linear", "bilinear", "trilinear"):
    _interpolation(_method, functools.partial(_by_planes, "bilinear_interp"))
