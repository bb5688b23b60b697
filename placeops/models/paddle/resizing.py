"""Interpolation. It is separable, so the 1-D and 3-D forms are made of our 2-D ops."""

import functools
import math
from collections.abc import Callable
from typing import Any

from placeops.program import Tensor
from placeops.registry import require

from ..formulas import in_compute_dtype, resample, scaled_size
from ..lowering import op, positions, require_float
from .entries import LAYOUTS, Floats, Ints, channels_first, entry, from_channels_first


def _interp_2d(name: str, x: Tensor, sizes: list[int], scales: list[float], **attrs: Any) -> Tensor:
    """Resize the last two axes, by `scales` if there are any and otherwise to `sizes`."""
    if scales:
        return op(name, x, scale=scales, **attrs)
    return op(name, x, out_h=sizes[0], out_w=sizes[1], **attrs)


def _interp_nd(name: str, x: Tensor, sizes: list[int], scales: list[float], **attrs: Any) -> Tensor:
    if x.ndim == 4:
        return _interp_2d(name, x, sizes, scales, **attrs)
    n, c, length, *plane = x.shape
    if plane:
        x = _interp_2d(name, x.reshape(n, c * length, *plane), sizes[1:], scales[1:], **attrs)
    area = math.prod(sizes[1:])
    x = x.reshape(n, c, length, area)
    return _interp_2d(name, x, [sizes[0], area], scales and [scales[0], 1], **attrs).reshape(
        n, c, *sizes
    )


def _linear(x: Tensor, sizes: list[int], scales: list[float], **attrs: Any) -> Tensor:
    resize = functools.partial(_interp_nd, "bilinear_interp")
    # A volume takes two passes, and is not rounded between them.
    return (in_compute_dtype(resize) if x.ndim == 5 else resize)(x, sizes, scales, **attrs)


@in_compute_dtype
def _bicubic(
    x: Tensor, sizes: list[int], scales: list[float], *, align_corners: bool, align_mode: int
) -> Tensor:
    """Paddle ignores align_mode here: it applies only to the linear forms."""
    require_float(x)
    for axis, size in enumerate(sizes, 2):
        length, out = x.shape[axis], positions(size)
        if align_corners:
            source = out * (length - 1) / max(size - 1, 1)
        else:
            ratio = 1 / scales[axis - 2] if scales else length / size
            source = (out + 0.5) * (ratio if size > 1 else 0) - 0.5
        x = resample(x, axis, source, cubic_a=-0.75)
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
        rank, sizes = x.ndim - 2, size_list or out_size
        require(1 <= rank <= 3, f"it takes 1 to 3 spatial axes, got {x.shape}.")
        scales = [] if sizes else scale_tensor or scale
        scales = scales * rank if len(scales) == 1 else scales
        if scales:
            pairs = zip(x.shape[2:], scales, strict=True)
            sizes = [scaled_size(size, factor) for size, factor in pairs]
        sizes = sizes or [out_d, out_h, out_w][-rank:]
        require(len(sizes) == rank and min(sizes) > 0, f"{x.shape} cannot be resized to {sizes}.")
        if tuple(sizes) != x.shape[2:]:
            x = resize(x, sizes, scales, align_corners=align_corners, align_mode=align_mode)
        return from_channels_first(x, data_format)


_register_interp("nearest", functools.partial(_interp_nd, "nearest_interp"))
_register_interp("bicubic", _bicubic)
for _method in ("linear", "bilinear", "trilinear"):
    _register_interp(_method, _linear)
