"""Resize."""

import math
from typing import Any, Literal

import numpy as np

from placeops.program import Tensor
from placeops.registry import Shape, is_inexact, require, size_hint

from ..lowering.common import (
    axes_of,
    host_values,
    on_axis,
    op,
)
from ..lowering.formulas import widened
from ..lowering.resizing import Resized, resample
from ..lowering.table import Call, Flag
from .entries import entry

_NEAREST_MODES: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _scaled(size: int, scale: float) -> int:
    if isinstance(scale, int) and size * scale <= 2**24:
        return size * scale
    # In float32, as onnxruntime does. In float64, 10 * float32(0.7) is below 7.
    return int(np.multiply(size, scale, dtype=np.float32))


def _ratio(out: int, size: int) -> float:
    require(out >= 0 and (out == 0) == (size == 0), f"an axis of {size} cannot become {out}.")
    if size == 0:
        return 1
    whole = size_hint(out) // size_hint(size)
    return whole if out == whole * size else out / size


def _resized_axes(
    x: Tensor, chosen: list[int], given: tuple[Tensor | None, ...], policy: str
) -> dict[int, Resized]:
    roi, scales, sizes = map(host_values, given)
    lengths, count = [x.shape[axis] for axis in chosen], len(chosen)
    require(
        sorted([len(scales), len(sizes)]) == [0, count] and len(roi) in (0, 2 * count),
        f"one of scales and sizes must have {count} values, and roi twice as many or none.",
    )
    require(all(0 < n < math.inf for n in scales), "scales must be positive.")
    if scales:
        scales = [int(x) if x % 1 == 0 else x for x in scales]  # so that sizes stay symbolic
        sizes = list(map(_scaled, lengths, scales))
    else:
        scales = list(map(_ratio, sizes, lengths))
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * count
            sizes = [int(n * scales[0] + 0.5) for n in lengths]
    roi = roi or [0] * count + [1] * count
    axes = map(Resized, lengths, sizes, scales, roi[:count], roi[count:])
    pairs = zip(chosen, axes, strict=True)
    return {k: each for k, each in pairs if each != (each.size, each.size, 1, 0, 1)}


def _as_interp_op(
    x: Tensor, axes: dict[int, Resized], mode: str, transformation: str, rounding: str
) -> Tensor | None:
    """Resize with nearest_interp or bilinear_interp if one of them fits, or else return None."""
    is_whole = all(each.out > 1 and each.out == each.size * each.scale for each in axes.values())
    if not (x.ndim == 4 and is_inexact(x.dtype) and axes.keys() == {2, 3} and is_whole):
        return None
    attrs = {"out_h": axes[2].out, "out_w": axes[3].out}
    attrs["align_corners"] = transformation == "align_corners"
    # nearest_interp finds positions in float32, as Paddle does, which first misses at a factor 41.
    is_repeat = all(x.out % x.size == 0 and x.out <= 40 * x.size for x in axes.values())
    if (mode, transformation, rounding) == ("nearest", "asymmetric", "floor") and is_repeat:
        return op("nearest_interp", x, **attrs)
    if mode == "linear" and transformation in ("half_pixel", "pytorch_half_pixel", "align_corners"):
        return op("bilinear_interp", x, **attrs, align_mode=0)
    return None


@entry("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    call: Call,
    antialias: Flag = 0,
    axes: Shape = (),
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
) -> Tensor:
    transformation = coordinate_transformation_mode
    crops = transformation == "tf_crop_and_resize"
    given, chosen = (roi if crops else None, scales, sizes), axes_of(axes or range(x.ndim), x.ndim)
    resized = _resized_axes(x, chosen, given, keep_aspect_ratio_policy)
    if (
        not antialias
        and (y := _as_interp_op(x, resized, mode, transformation, nearest_mode)) is not None
    ):
        return y
    is_rounded = mode != "nearest" and not is_inexact(x.dtype)
    y = x if mode == "nearest" else widened(x)
    y = y.astype("float32" if x.dtype.itemsize < 4 else "float64") if is_rounded else y
    sources = {axis: each.sources(transformation) for axis, each in resized.items()}
    for axis, at in sources.items():
        last = x.shape[axis] - 1
        if mode == "nearest":
            near = (at + 0.5).astype(np.float32) - 0.5  # so that 0.5 / float32(1 / 3) is 1.5
            # Opset 10 rounds up when it shrinks, which ONNX's converter leaves out.
            rounding = "ceil" if call.node.opset == 10 and resized[axis].scale < 1 else nearest_mode
            y = y.take(_NEAREST_MODES[rounding](near).clip(0, last).astype(np.int64), axis)
            continue
        y = resample(
            y,
            axis,
            at.clip(0, last) if crops else at,
            cubic_a=cubic_coeff_a if mode == "cubic" else None,
            stretch=max(1 / resized[axis].scale, 1) if antialias else 1,
            exclude_outside=bool(exclude_outside),
        )
    for axis, at in sources.items() if crops else ():
        is_inside = on_axis((at >= 0) & (at <= x.shape[axis] - 1), axis, x.ndim)
        y = y.where(is_inside, extrapolation_value)
    return (op("round", y) if is_rounded else y).astype(x.dtype)
