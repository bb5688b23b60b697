"""Sorts, the elements of a given rank, searches in sorted rows, and histograms."""

import functools
import math
from typing import Any

from placeops.program import Tensor
from placeops.registry import is_inexact

from ..lowering import selection
from ..lowering.common import axis_of, op
from ..lowering.formulas import widened
from ..lowering.scatter import ordered
from ..lowering.table import Call
from .entries import entry, supported
from .promotion import result_type, tensor_of
from .scans import positions_along, scan


@entry("sort sort.stable", stable=None)
def _sort(x: Tensor, *, dim: int, descending: bool) -> Any:
    return ordered("argsort", x, dim, descending=descending, stable=True)


@entry("topk", sorted=None)
def _topk(x: Tensor, k: int, dim: int, largest: bool) -> Any:
    return ordered("topk", x, dim, k=k if x.ndim else 1, largest=largest)


def _ranked(rank: Any, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    """An element of each row, and its position. `rank` finds it in the sorted row."""
    axis = axis_of(dim, max(x.ndim, 1))
    values, order = ordered("argsort", x if x.ndim else x[None], axis)
    at = rank(values, axis)
    shape = [1 if k == axis else size for k, size in enumerate(x.shape) if keepdim or k != axis]
    return tuple(op("take_along_axis", y, at, axis=axis).reshape(shape) for y in (values, order))


@entry("kthvalue")
def _kthvalue(x: Tensor, k: int, dim: int, keepdim: bool, *, call: Call) -> tuple[Tensor, ...]:
    at = call.constant(k - 1, "int64").reshape([1] * max(x.ndim, 1))
    return _ranked(lambda values, axis: at, x, dim, keepdim)


def _middle(skips_nan: bool, values: Tensor, axis: int) -> Tensor:
    """The lower of two. NaN is sorted last, so the first follows the numbers."""
    size, count = values.shape[axis], (values == values).astype("int64").sum(axis, keepdims=True)
    if skips_nan:
        return (count - 1).maximum(0) // 2
    return count.where(count < size, (size - 1) // 2)


def _median_of_all(skips_nan: bool, x: Tensor) -> Tensor:
    if not x.size:
        supported(is_inexact(x.dtype), "no integers")
        return x.full(math.nan, ())
    return _ranked(functools.partial(_middle, skips_nan), x.reshape(x.size), 0, False)[0]


for _kind, _skips_nan in {"median": False, "nanmedian": True}.items():
    entry(_kind)(functools.partial(_median_of_all, _skips_nan))
    entry(f"{_kind}.dim")(functools.partial(_ranked, functools.partial(_middle, _skips_nan)))


def _end_of_longest_run(values: Tensor, axis: int) -> Tensor:
    def combine(a: Tensor, a_start: Tensor, b: Tensor, b_start: Tensor) -> list[Tensor]:
        return [b, a_start.where(a == b, b_start)]

    positions = positions_along(values, axis)
    starts = scan(combine, [values, positions], axis)[1]
    return (positions - starts).argmax(axis, keepdims=True)


entry("mode")(functools.partial(_ranked, _end_of_longest_run))


@entry("searchsorted.Tensor searchsorted.Scalar", out_int32=None)
def _searchsorted(
    edges: Tensor,
    x: Any,
    *,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
    call: Call,
) -> Tensor:
    """A binary search, with the same steps for every element."""
    edges, x = (tensor_of(call, each, result_type(edges, x)) for each in (edges, x))
    edges = edges if sorter is None else op("take_along_axis", edges, sorter, axis=-1)
    size, keys = edges.shape[-1], x.reshape(x.size) if edges.ndim == 1 else x
    low, high = (call.constant(each, "int64").broadcast_to(keys.shape) for each in (0, size))
    reach = 1
    while reach <= size:
        middle, reach = (low + high) // 2, 2 * reach
        edge = op("take_along_axis", edges, middle.minimum(size - 1), axis=-1)
        is_left = (edge > keys if right or side == "right" else edge >= keys) | (low == high)
        low, high = low.where(is_left, middle + 1), middle.where(is_left, high)
    return low.reshape(x.shape)


@entry("bucketize.Tensor bucketize.Scalar", out_int32=None)
def _bucketize(x: Any, edges: Tensor, *, right: bool, call: Call) -> Tensor:
    return _searchsorted(edges, x, right=right, call=call)


@entry("histc")
def _histc(x: Tensor, bins: int, least: float, most: float, *, call: Call) -> Tensor:
    """Equal bounds stand for those of the data. What is outside them is not counted."""
    x = (widened(x) if is_inexact(x.dtype) else x.astype("float32")).reshape(x.size)
    low, high = (tensor_of(call, each, x.dtype) for each in (least, most))
    if least == most and x.size:
        low, high = x.min(), x.max()
        low, high = (low - 1).where(low == high, low), (high + 1).where(low == high, high)
    is_inside = (x >= low) & (x <= high)
    at = ((x - low) * bins / (high - low)).where(is_inside, 0).astype("int32").minimum(bins - 1)
    return op("scatter_add", at.full(0, (bins,)), at, is_inside.astype("int32"))


@entry("unique_dim", sorted=None, return_inverse=None, return_counts=None)
def _unique_slices(x: Tensor, dim: int | None) -> tuple[Tensor, ...]:
    values, _, inverse, counts = selection.unique(x, dim, True)
    return values, inverse, counts


@entry("_unique _unique2", sorted=None, return_inverse=None, return_counts=None)
def _unique(x: Tensor) -> tuple[Tensor, ...]:
    values, inverse, counts = _unique_slices(x, None)
    return values, inverse.reshape(x.shape), counts
