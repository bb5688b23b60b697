"""Operators that write at indices, sort, or read at fractional positions."""

from typing import Literal, TypeAlias

from placeops.program import Tensor

from ..lowering import scatter
from ..lowering.common import op
from ..lowering.sampling import affine_grid
from ..lowering.table import Flag, Int, Ints
from .entries import entry

_Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCE = {"none": "assign", "max": "amax", "min": "amin"}
_MODES = {"linear": "bilinear", "cubic": "bicubic"}


@entry("ScatterElements Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: _Reduction = "none"
) -> Tensor:
    return scatter.scatter_elements(x, indices, updates, axis, _REDUCE.get(reduction, reduction))


@entry("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: _Reduction = "none"
) -> Tensor:
    return scatter.scatter_nd(x, indices, updates, _REDUCE.get(reduction, reduction))


@entry("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    return scatter.updated_cache(cache, update, starts, axis, mode == "circular")


@entry("TopK", sorted=[0, 1])
def top_k(x: Tensor, k: Int, *, axis: int = -1, largest: Flag = 1) -> tuple[Tensor, Tensor]:
    return scatter.ordered("topk", x, axis, k=k, largest=bool(largest))


@entry("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: Flag = 0,
) -> Tensor:
    attrs = {"mode": _MODES.get(mode, mode), "padding_mode": padding_mode}
    return op("grid_sample", x, grid, **attrs, align_corners=bool(align_corners))


@entry("AffineGrid")
def affine(theta: Tensor, size: Ints, *, align_corners: Flag = 0) -> Tensor:
    return affine_grid(theta, size, bool(align_corners))
