"""Interpolation. What our 2-D ops do not cover is separable, and runs one axis at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
from ..lowering.formulas import in_compute_dtype, resample
from ..lowering.table import Floats, Ints
from .entries import LAYOUTS, entry


def _interp_2d(name: str, x: Tensor, sizes: list[int], scales: list[float], **attrs: Any) -> Tensor:
    """Resize images by `scales` if there are any, and otherwise to `sizes`."""
    if scales:
        return op(name, x, scale=scales, **attrs)
    return op(name, x, out_h=sizes[0], out_w=sizes[1], **attrs)


def _steps(x: Tensor, sizes: list[int], scales: list[float], align_corners: bool) -> list[float]:
    """Return the input pixels per output pixel, for each spatial axis."""
    pairs = zip(x.shape[2:], sizes, strict=True)
    if align_corners:
        return [(length - 1) / max(size - 1, 1) for length, size in pairs]
    return [1 / scale for scale in scales] or [length / size for length, size in pairs]


def _sources(size: int, step: float, half_pixel: bool) -> NDArray[Any]:
    return (positions(size) + half_pixel / 2) * step - half_pixel / 2


def _nearest(x: Tensor, sizes: list[int], scales: list[float], **attrs: Any) -> Tensor:
    if x.ndim == 4:
        return _interp_2d("nearest_interp", x, sizes, scales, **attrs)
    for axis, step in enumerate(_steps(x, sizes, scales, attrs["align_corners"]), 2):
        # In float32, as in Paddle: at a pixel's edge, rounding decides.
        at = positions(sizes[axis - 2]).astype(np.float32) * np.float32(step)
        nearest = (at.astype(np.float64) + attrs["align_corners"] / 2).astype(np.int64)
        x = x.take(np.minimum(nearest, x.shape[axis] - 1), axis)
    return x


def _bilinear(x: Tensor, sizes: list[int], scales: list[float], **attrs: Any) -> Tensor:
    return _interp_2d("bilinear_interp", x, sizes, scales, **attrs)


@in_compute_dtype
def _linear(
    x: Tensor, sizes: list[int], scales: list[float], *, align_corners: bool, align_mode: int
) -> Tensor:
    require_float(x)
    for axis, step in enumerate(_steps(x, sizes, scales, align_corners), 2):
        if (sizes[axis - 2], step) != (x.shape[axis], 1):
            at = _sources(sizes[axis - 2], step, not (align_corners or align_mode))
            x = resample(x, axis, at)
    return x


@in_compute_dtype
def _bicubic(
    x: Tensor, sizes: list[int], scales: list[float], *, align_corners: bool, align_mode: int
) -> Tensor:
    """Paddle ignores align_mode here, and as in its other 2-D forms, a lone pixel has no step."""
    require_float(x)
    for axis, step in enumerate(_steps(x, sizes, scales, align_corners), 2):
        size = sizes[axis - 2]
        at = _sources(size, step if size > 1 else 0, not align_corners)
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
