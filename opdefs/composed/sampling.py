"""grid_sample: reads an image at fractional positions, for any number of spatial axes."""

import math
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    BoolAttr,
    ChoiceAttr,
    Input,
    InvalidArgumentError,
    Output,
    Shape,
    Split,
    TensorMeta,
    require,
    require_rank,
    shapes_agree,
)

from ..casekit import empty, hard, invalid, normal, ordinary, uniform
from ..common.shorthand import define
from ..primitives.common import arange
from .common import call

_CUBIC_A = -0.75


def _reflected(at: Tensor, size: int, align_corners: bool) -> Tensor:
    """The mirrors stand on the end pixels' centres if corners align, and else on their edges."""
    edge, period = (0, max(2 * size - 2, 1)) if align_corners else (0.5, 2 * size)
    phase = (at + edge) % period
    return phase.minimum(period - phase) - edge


def _taps(
    grid: Tensor, size: int, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """The whole positions that each point reads along one axis, and their weights: [taps, ...]."""
    at = (grid + 1) * (size - 1) / 2 if align_corners else ((grid + 1) * size - 1) / 2
    if padding_mode != "reflection":  # nothing changes further out, and infinity has no fraction
        at = at.maximum(-3).minimum(size + 2)
    if mode == "nearest":
        at = _reflected(at, size, align_corners) if padding_mode == "reflection" else at
        return call("round", at)[None], at.constant(1).where(at == at, at)[None]
    if mode == "bilinear" and padding_mode != "zeros":  # as in torch, the border has no slope
        inner = _reflected(at, size, align_corners) if padding_mode == "reflection" else at
        at = at.where((inner > 0) & (inner < size - 1), at.detach())
    offsets = at.constant([0, 1] if mode == "bilinear" else [-1, 0, 1, 2])[:, None, None]
    # The distance to each tap. abs would have no slope at a pixel's centre.
    d = at - at.floor() - offsets
    taps, d = at.floor() + offsets, d.where(offsets <= 0, -d)
    taps = _reflected(taps, size, align_corners) if padding_mode == "reflection" else taps
    if mode == "bilinear":
        return taps, 1 - d
    near, far = (((_CUBIC_A + 2) * d - 1) * d - 1) * (d - 1), _CUBIC_A * (d - 1) * (d - 2) ** 2
    return taps, near.where(np.array([False, True, True, False])[:, None, None], far)


def _grid_sample(x: Tensor, grid: Tensor, **attrs: Any) -> Tensor:
    (batch, channels, *sizes), points = x.shape, math.prod(grid.shape[1:-1])
    grid = grid.reshape(batch, points, len(sizes))
    # Each spatial axis puts an axis of taps in front of [batch, points].
    index, weights = arange(x, 0, batch, dtype="int32")[:, None], x.constant(1)
    is_inside = x.constant(np.array(True))
    for axis, size in enumerate(sizes):
        taps, weight = _taps(grid[..., -1 - axis], size, **attrs)
        taps, weight = (y.reshape(len(y), *[1] * axis, batch, points) for y in (taps, weight))
        index = index * size + taps.astype("int32").maximum(0).minimum(size - 1)
        weights, is_inside = weights * weight, is_inside & (taps >= 0) & (taps < size)
    rows = x.transpose(0, *range(2, x.ndim), 1).reshape(batch * math.prod(sizes), channels)
    pixels = rows.take(index, 0)
    if attrs["padding_mode"] == "zeros":
        pixels = pixels.where(is_inside[..., None], 0)
    return (pixels * weights[..., None]).sum(range(len(sizes))).mT


def _infer(x: TensorMeta, grid: TensorMeta, **_: Any) -> Shape:
    require_rank("x", x, at_least=3)
    batch, channels, *sizes = x.shape
    if grid.ndim != x.ndim or not shapes_agree(
        (grid.shape[0], grid.shape[-1]), (batch, len(sizes))
    ):
        raise InvalidArgumentError(
            f"for x {x.shape}, grid must have the same rank and batch, and a last size of "
            f"{len(sizes)}, got {grid.shape}."
        )
    require(0 not in sizes, "x has no pixels to read.")
    require(batch * math.prod(sizes) < 2**31, "x must have fewer than 2^31 pixels.")
    return (batch, channels, *grid.shape[1:-1])


def _split(x: TensorMeta, grid: TensorMeta, **_: Any) -> Split:
    points = range(2, x.ndim)
    image = [0, 1, *[None] * len(points)]
    return Split({"x": image, "grid": [0, *points, None], "out": [0, 1, *points]})


_IMAGE = {"x": normal(2, 3, 4, 5), "grid": uniform(2, 6, 7, 2, low=-1.5, high=1.5)}

# fmt: off
NAMES = (
    define(
        "grid_sample",
        "x, interpolated at the points of a grid. A point that is NaN gives NaN.",
        _grid_sample,
        inputs=[
            Input("x", "[N, C, ...], with any number of spatial axes."),
            Input("grid", "[N, ..., spatial axes], of x's rank. Coordinates run from -1 to 1, and the first is along x's last axis."),
        ],
        attrs=[
            ChoiceAttr("mode", "The filter along each axis. The cubic is Keys', with a = -0.75.", choices=("bilinear", "nearest", "bicubic"), default="bilinear"),
            ChoiceAttr("padding_mode", "What lies outside x.", choices=("zeros", "border", "reflection"), default="zeros"),
            BoolAttr("align_corners", "-1 and 1 are the centres of the end pixels, and not their outer edges.", default=True),
        ],
        outputs=[Output("out", "[N, C], and then the grid's spatial sizes.")],
        infer_shape=_infer, split=_split,
        cases=[
            ordinary("bilinear", **_IMAGE),
            hard("bicubic", **_IMAGE, mode="bicubic", padding_mode="reflection", align_corners=False).only("float32"),
            empty("no_samples", x=normal(0, 3, 4, 5), grid=normal(0, 6, 7, 2)),
            invalid("coordinates", "a last size of 2", x=normal(1, 1, 2, 2), grid=normal(1, 2, 2, 3)),
        ],
    ),
)
# fmt: on
