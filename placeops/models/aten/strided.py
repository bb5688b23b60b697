"""Views that overlap or run diagonally. Each is a gather by a table of positions."""

import math
from collections.abc import Sequence
from typing import Any

from placeops.program import Tensor

from ..lowering.common import axis_of, constant, iota, on_axis, tracer_of
from ..lowering.scatter import index_put
from .entries import Memory, entry, supported

Sizes = Sequence[int]


def _positions(x: Tensor, shape: Sizes, strides: Sizes, offset: int) -> Tensor:
    at = constant(tracer_of(x), offset, "int64")
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        at = at + on_axis(iota(tracer_of(x), size) * stride, axis, len(shape))
    return at


@entry("unfold unfold_copy")
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x[None][:size]
    axis = axis_of(dim, x.ndim)
    y = x.take(_positions(x, [(x.shape[axis] - size) // step + 1, size], [step, 1], 0), axis)
    return y.transpose(*range(axis + 1), *range(axis + 2, y.ndim), axis + 1)


# These locate a view's elements. They give an order of x's axes, how many of the last are merged
# into one, and the positions along that.


def _diagonal(x: Tensor, offset: int, dim1: int, dim2: int) -> tuple[Sizes, int, Tensor]:
    axes = [axis_of(dim, x.ndim) for dim in (dim1, dim2)]
    (rows, columns), row, column = (x.shape[k] for k in axes), max(-offset, 0), max(offset, 0)
    count = max(min(rows - row, columns - column), 0)
    at = _positions(x, [count], [columns + 1], row * columns + column)
    return [*(k for k in range(x.ndim) if k not in axes), *axes], 2, at


def _strided(
    x: Tensor, shape: Sizes, strides: Sizes, offset: int | None, *, memory: Memory | None
) -> tuple[Sizes, int, Tensor]:
    supported(memory, "a tensor with gaps, overlaps or a varying offset in its memory")
    order, start = memory or ((), 0)
    first = 0 if offset is None else offset - start
    last = first + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    supported(0 in shape or 0 <= first <= last < x.size, "memory outside its tensor")
    return order, x.ndim, _positions(x, shape, strides, first)


def _merged(x: Tensor, count: int) -> Tensor:
    return x.reshape(*x.shape[: x.ndim - count], math.prod(x.shape[x.ndim - count :]))


def _read(x: Tensor, order: Sizes, count: int, at: Tensor) -> Tensor:
    return _merged(x.transpose(order), count).take(at, -1)


def _written(x: Tensor, source: Tensor, order: Sizes, count: int, at: Tensor) -> Tensor:
    moved = x.transpose(order)
    rows = _merged(moved, count)
    updates = source.astype(x.dtype).reshape(*rows.shape[:-1], at.size)
    y = index_put(rows.T, [at.reshape(at.size)], updates.T, "assign").T
    return y.reshape(moved.shape).transpose([order.index(k) for k in range(x.ndim)])


entry("diagonal diagonal_copy")(lambda x, *where: _read(x, *_diagonal(x, *where)))
entry("diagonal_scatter")(lambda x, source, *where: _written(x, source, *_diagonal(x, *where)))


@entry("as_strided as_strided_copy")
def _as_strided(x: Tensor, *where: Any, memory: Memory | None) -> Tensor:
    return _read(x, *_strided(x, *where, memory=memory))


@entry("as_strided_scatter")
def _as_strided_scatter(x: Tensor, source: Tensor, *where: Any, memory: Memory | None) -> Tensor:
    return _written(x, source, *_strided(x, *where, memory=memory))
