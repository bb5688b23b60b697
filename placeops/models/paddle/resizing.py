"""Interpolation. What our 2-D ops do not cover is separable, and runs one axis at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.opdefs.common.interpolation import scaled_size
from placeops.program import Tensor
from placeops.registry import require

from ..lowering.common import (
    channels_first,
    from_channels_first,
    op,
    positions,
    require_float,
)
from ..lowering.formulas import in_compute_dtype
from ..lowering.resizing import Resized, resample
from ..lowering.table import Floats, Ints
from .entries import LAYOUTS, entry


def _interp_2d(name: str, x: Tensor, sizes: list[int], scales: list[float], **attrs: Any) -> Tensor:
    """Resize images by `scales` if there are any, and otherwise to `sizes`."""
    if scales:
        return op(name, x, scale=scales, **attrs)
    return op(name, x, out_h=sizes[0], out_w=sizes[1], **attrs)


def _axes(x: Tensor, sizes: list[int], scales: list[float]) -> dict[int, Resized]:
    scales = scales or [out / size for out, size in zip(sizes, x.shape[2:], strict=True)]
    return dict(enumerate(map(Resized, x.shape[2:], sizes, scales), 2))


def _nearest(x: Tensor, sizes: list[int], scales: list[float], **attrs: Any) -> Tensor:
    if x.ndim == 4:
        return _interp_2d("nearest_interp", x, sizes, scales, **attrs)
    for axis, (size, out, scale, *_) in _axes(x, sizes, scales).items():
        step = (size - 1) / max(out - 1, 1) if attrs["align_corners"] else 1 / scale
        # In float32, as in Paddle: at a pixel's edge, rounding decides.
        at = positions(out).astype(np.float32) * np.float32(step)
        nearest = (at.astype(np.float64) + attrs["align_corners"] / 2).astype(np.int64)
        x = x.take(np.minimum(nearest, size - 1), axis)
    return x


def _bilinear(x: Tensor, sizes: list[int], scales: list[float], **attrs: Any) -> Tensor:
    return _interp_2d("bilinear_interp", x, sizes, scales, **attrs)


@in_compute_dtype
def _linear(
    x: Tensor, sizes: list[int], scales: list[float], *, align_corners: bool, align_mode: int
) -> Tensor:
    require_float(x)
    mode = "align_corners" if align_corners else "asymmetric" if align_mode else "half_pixel"
    for axis, each in _axes(x, sizes, scales).items():
        if (each.out, each.scale) != (each.size, 1):
            x = resample(x, axis, each.sources(mode))
    return x


@in_compute_dtype
def _bicubic(
    x: Tensor, sizes: list[int], scales: list[float], *, align_corners: bool, align_mode: int
) -> Tensor:
    """Paddle ignores align_mode here, and as in its other 2-D forms, a lone pixel has no step."""
    require_float(x)
    for axis, each in _axes(x, sizes, scales).items():
        each = each if each.out > 1 else each._replace(scale=math.inf)
        at = each.sources("align_corners" if align_corners else "half_pixel")
        x = resample(x, axis, at, cubic_a=-0.75)
    return x


def _register_interp(method: str, resize: Callable[..., Tensor]) -> None:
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
        rank, sizes = x.ndim - 2, list(size_list or out_size)
        require(1 <= rank <= 3, f"it takes 1 to 3 spatial axes, got {x.shape}.")
        scales = [] if sizes else list(scale_tensor or scale)
        scales = scales * rank if len(scales) == 1 else scales
        if scales:
            sizes = [scaled_size(*pair) for pair in zip(x.shape[2:], scales, strict=True)]
        sizes = sizes or [out_d, out_h, out_w][-rank:]
        is_valid = len(sizes) == rank and all(size > 0 for size in sizes)
        require(is_valid, f"{x.shape} cannot be resized to {sizes}.")
        if tuple(sizes) != x.shape[2:]:
            x = resize(x, sizes, scales, align_corners=align_corners, align_mode=align_mode)
        return from_channels_first(x, data_format)


_register_interp("nearest", _nearest)
_register_interp("linear", _linear)
_register_interp("bilinear", _bilinear)
_register_interp("trilinear", _linear)
_register_interp("bicubic", _bicubic)
