"""Launches interpolation.cu."""

import functools
from typing import Any

from placeops.opdefs.common.interpolation import spatial_axes
from placeops.registry import compute_dtype

from ..runtime.launch import Scheduled
from ..schedule import Buffer, Schedule
from ..sources import Source
from .images import ImagePair


def _interpolate(
    is_bilinear: bool, schedule: Schedule, x: Buffer, out_grad: Buffer | None = None, **attrs: Any
) -> None:
    (result,) = schedule.outputs
    if out_grad:
        schedule.ignore(x)
    if result.size == 0:
        return
    rows, columns = axes = spatial_axes(x.shape, **attrs)
    images = ImagePair(result, out_grad, rows.dim) if out_grad else ImagePair(x, result, rows.dim)
    corners, width = attrs["align_corners"], images.width
    is_shifted = not (corners or attrs["align_mode"]) if is_bilinear else corners
    source = Source.of("fused/interpolation.cu", T=x.dtype, V=width, BILINEAR=is_bilinear)
    tap_words = 1 + compute_dtype(x.dtype).itemsize // 4
    fields = {
        "source": out_grad or x,
        "result": result,
        "taps": schedule.scratch((rows.out + columns.out) * tap_words, "int64"),
        "starts": out_grad and schedule.scratch(rows.size + columns.size + 2, "int64"),
        "axes": [
            {"size": each.size, "out_size": each.out, "ratio": each.ratio, "shift": is_shifted / 2}
            | {"first_tap": k * rows.out, "first_start": k * (rows.size + 1)}
            for k, each in enumerate(axes)
        ],
    }
    longest = max(max(each.size + 1, each.out) for each in axes)
    images.launch(schedule, source, "interpolation_taps", longest * width, **fields)
    kernel = "interpolate_grad" if out_grad else "interpolate"
    images.launch(schedule, source, kernel, result.size, **fields)


NEAREST, BILINEAR = (Scheduled(functools.partial(_interpolate, x)) for x in (False, True))
"""Each is an op's kernel and, given out_grad, its gradient's."""
