"""Ops that write at indices, sort, or read at fractional positions."""

from typing import Literal

from placeops.program import Tensor

from ..lowering import scatter
from ..lowering.sampling import affine_grid
from ..lowering.table import Int, Ints
from .entries import entry, one_to_one

one_to_one("grid_sample", "mode padding_mode align_corners")
entry("scatter_nd_add")(lambda x, index, updates: scatter.scatter_nd(x, index, updates, "add"))
entry("argsort", stable=None)(
    lambda x, *, axis, descending: scatter.ordered("argsort", x, axis, descending=descending)
)


@entry("topk", sorted=None)
def _topk(x: Tensor, k: Int, *, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    return scatter.ordered("topk", x, axis, k=k, largest=largest)


@entry("put_along_axis put_along_axis_")
def _put_along_axis(
    x: Tensor,
    index: Tensor,
    values: Tensor,
    *,
    axis: int,
    reduce: Literal["assign", "add", "mul", "multiply", "mean", "amax", "amin"],
    include_self: bool,
) -> Tensor:
    how = "mul" if reduce == "multiply" else reduce
    return scatter.scatter_elements(x, index, values, axis, how, include_self)


@entry("scatter scatter_")
def _scatter(x: Tensor, index: Tensor, updates: Tensor, *, overwrite: bool) -> Tensor:
    """Without `overwrite`, a row becomes the sum of its updates alone."""
    if index.ndim:
        index, updates = index.reshape(index.shape[0]), updates[: index.shape[0]]
    return scatter.index_put(x, [index], updates, "assign" if overwrite else "add", False)


@entry("index_put index_put_")
def _index_put(x: Tensor, indices: list[Tensor], value: Tensor, *, accumulate: bool) -> Tensor:
    return scatter.masked_put(x, indices, value, accumulate)


@entry("affine_grid")
def _affine_grid(theta: Tensor, shape: Ints, *, align_corners: bool) -> Tensor:
    return affine_grid(theta, shape, align_corners)
