"""Resize. It is separable: along each axis, a weighted sum of gathers from tables on the host."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placeops.program import Tensor
from placeops.registry import Shape, is_inexact, require

from .common import (
    Call,
    Flag,
    axes_of,
    on_axis,
    op,
    operator,
    positions,
    require_float,
    require_table,
    widened,
)

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Axis(NamedTuple):
    size: int
    out: int
    scale: float
    start: float
    end: float

    def sources(self, transformation: str) -> NDArray[Any]:
        """Where in the input each output lies."""
        size, out, scale, start, end = self
        at = positions(out)
        match transformation:
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "align_corners":
                return at * (size - 1) / max(out - 1, 1)
            case "tf_crop_and_resize":
                steps = at * (size - 1) / (out - 1) if out > 1 else at + (size - 1) / 2
                return start * (size - 1) + (end - start) * steps
            case "pytorch_half_pixel" if out == 1:
                return np.zeros(1)
            case "half_pixel_symmetric":
                return (size - out / scale) / 2 + (at + 0.5) / scale - 0.5
        return (at + 0.5) / scale - 0.5


def _axes(
    call: Call, x: Tensor, chosen: list[int], given: tuple[Tensor | None, ...], policy: str
) -> dict[int, _Axis]:
    roi, scales, sizes = map(call.values, given)
    lengths, count = [x.shape[axis] for axis in chosen], len(chosen)
    require(
        sorted([len(scales), len(sizes)]) == [0, count] and len(roi) in (0, 2 * count),
        f"one of scales and sizes must have {count} values, and roi twice as many or none.",
    )
    require(all(0 < n < math.inf for n in scales or sizes), "scales and sizes must be positive.")
    if scales:
        # In the scales' own float32, as onnxruntime: 10 * float32(0.7) is 6.9999999 in float64.
        sizes = [int(np.float32(n * scale)) for n, scale in zip(lengths, scales, strict=True)]
    else:
        scales = [out / n for out, n in zip(sizes, lengths, strict=True)]
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * count
            sizes = [int(n * scales[0] + 0.5) for n in lengths]
    roi = roi or [0] * count + [1] * count
    axes = map(_Axis, lengths, sizes, scales, roi[:count], roi[count:])
    pairs = zip(chosen, axes, strict=True)
    return {k: each for k, each in pairs if each != (each.size, each.size, 1, 0, 1)}


def _fused(x: Tensor, axes: dict[int, _Axis], mode: str, transformation: str, rounding: str) -> Any:
    """The upsampling of images that most models have, or None."""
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


def _filter(at: NDArray[Any], cubic_a: float | None, stretch: float) -> tuple[Any, Any]:
    """[taps, out] positions and weights, of the triangle or of Keys' cubic."""
    reach = math.ceil((1 if cubic_a is None else 2) * stretch)
    require_table(2 * reach * max(len(at), 1))
    taps = np.floor(at).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    d = abs(taps - at) / stretch
    if (a := cubic_a) is None:
        return taps, np.maximum(1 - d, 0)
    near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return taps, np.where(d <= 1, near, np.where(d < 2, far, 0))


@operator("Resize")
def resize(
    call: Call,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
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
) -> Any:
    transformation = coordinate_transformation_mode
    crops = transformation == "tf_crop_and_resize"
    given, chosen = (roi if crops else None, scales, sizes), axes_of(axes or range(x.ndim), x.ndim)
    resized = _axes(call, x, chosen, given, keep_aspect_ratio_policy)
    if mode != "nearest":
        require_float(x)
    if not antialias and (y := _fused(x, resized, mode, transformation, nearest_mode)) is not None:
        return y
    y = x if mode == "nearest" else widened(x)
    sources = {axis: each.sources(transformation) for axis, each in resized.items()}
    for axis, at in sources.items():
        last = x.shape[axis] - 1
        if mode == "nearest":
            near = (at + 0.5).astype(np.float32) - 0.5  # so that 0.5 / float32(1 / 3) is 1.5
            y = y.take(_ROUNDINGS[nearest_mode](near).clip(0, last).astype(np.int64), axis)
            continue
        stretch = max(1 / resized[axis].scale, 1) if antialias else 1
        inside = at.clip(0, last) if crops else at
        taps, weights = _filter(inside, cubic_coeff_a if mode == "cubic" else None, stretch)
        weights = weights * ((taps >= 0) & (taps <= last)) if exclude_outside else weights
        weights = (weights / weights.sum(0)).reshape(*taps.shape, *[1] * (x.ndim - axis - 1))
        y = (y.take(taps.clip(0, last), axis) * call.constant(weights, y.dtype)).sum(axis)
    for axis, at in sources.items() if crops else ():
        is_inside = on_axis((at >= 0) & (at <= x.shape[axis] - 1), axis, x.ndim)
        y = y.where(is_inside, extrapolation_value)
    return y.astype(x.dtype)
