"""Gathers and scatters."""

import math
from collections.abc import Sequence
from typing import Any

from placeops.opdefs.composed.scatter import put_along_axis
from placeops.program import Tensor
from placeops.registry import always_equal, broadcast_shapes

from ..lowering import selection
from ..lowering.common import axis_of, host_number, iota, on_axis, op, tracer_of
from ..lowering.gradients import gradients
from ..lowering.indexing import flat_index, gather, wrap_negative
from ..lowering.scatter import index_put, masked_put
from ..lowering.table import Call
from .entries import entry
from .movement import along, span
from .promotion import tensor_of

_REDUCERS = {"sum": "add", "prod": "mul", "mean": "mean", "amax": "amax", "amin": "amin"}


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


def _flat(x: Tensor) -> Tensor:
    return x.reshape(x.size)


entry("nonzero")(lambda x: selection.nonzero(x, 1))


@entry("embedding", padding_idx=None, scale_grad_by_freq=None, sparse=None)
def _embedding(weight: Tensor, ids: Tensor) -> Tensor:
    return op("embedding", ids, weight) if weight.dtype.kind not in "biu" else weight.take(ids, 0)


@entry("embedding_dense_backward")
def _embedding_backward(
    grad: Tensor, ids: Tensor, count: int, padding_idx: int, by_frequency: bool
) -> Tensor:
    ids, rows = ids.reshape(ids.size), grad.reshape(ids.size, grad.shape[-1])
    total = op("scatter_add", rows.full(0, (count, rows.shape[1])), ids, rows)
    if by_frequency:
        uses = op("scatter_add", rows.full(0, (count,)), ids, rows.full(1, ids.shape))
        total = total / uses.maximum(1)[:, None]
    if padding_idx < 0:
        return total
    return total.where(iota(tracer_of(grad), count)[:, None] != padding_idx, 0)


@entry("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.take(_at_least_1d(index), dim) if x.ndim else x[None].take(index.reshape(()), 0)


@entry("gather", sparse_grad=None)
def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Here and in a scatter, torch refuses a negative index, as our ops do."""
    if not index.size:
        return x.full(0, index.shape)
    x, at = _at_least_1d(x), _at_least_1d(index)
    axis = axis_of(dim, x.ndim)
    x = x[tuple(slice(None if k == axis else size) for k, size in enumerate(at.shape))]
    return op("take_along_axis", x, at, axis=axis).reshape(index.shape)


def _indexed_first(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], int]:
    """The order of x's axes with the indexed ones first, and where their result goes.

    As in NumPy, it takes their place if they are neighbours, and otherwise comes first.
    """
    axes = [k for k, each in enumerate(indices) if each is not None]
    is_run = axes == list(range(axes[0], axes[0] + len(axes)))
    return [*axes, *(k for k in range(x.ndim) if k not in axes)], axes[0] if is_run else 0


def _without_masks(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    found: list[Tensor | None] = []
    for each in indices:
        is_mask = each is not None and each.dtype.itemsize == 1
        found.extend(selection.nonzero(each, 0) if each is not None and is_mask else [each])
    return found


@entry("index.Tensor _unsafe_index.Tensor")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    order, start = _indexed_first(x, indices := _without_masks(indices))
    given = [each for each in indices if each is not None]
    if len(given) == 1:
        return gather(x, given[0], order[0])
    x, count = x.transpose(order), len(given)
    sizes, rest = x.shape[:count], x.shape[count:]
    first, *others = map(wrap_negative, given, sizes)
    flat = flat_index(first.astype("int64"), others, sizes[1:])
    y, rank = x.reshape(math.prod(sizes), *rest).take(flat, 0), flat.ndim
    return y.transpose(*range(rank, rank + start), *range(rank), *range(rank + start, y.ndim))


@entry("index_put _unsafe_index_put")
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    values = values.astype(x.dtype)
    if len(indices) == 1 and indices[0] is not None and indices[0].dtype == bool:
        return masked_put(x, indices[:1], values, accumulate)  # type: ignore[arg-type]
    order, start = _indexed_first(x, indices := _without_masks(indices))
    given, moved = [each for each in indices if each is not None], x.transpose(order)
    shape, rest = broadcast_shapes(*(each.shape for each in given)), moved.shape[len(given) :]
    full, end = (*rest[:start], *shape, *rest[start:]), start + len(shape)
    values = values.reshape(values.shape[max(values.ndim - len(full), 0) :]).broadcast_to(full)
    values = values.transpose(*range(start, end), *range(start), *range(end, len(full)))
    y = index_put(moved, given, values, "add" if accumulate else "assign")
    return y.transpose([order.index(k) for k in range(x.ndim)])


def _scatter(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if not index.size:
        return x
    base, index, source = map(_at_least_1d, (x, index, source))
    attrs: Any = {"axis": axis_of(dim, base.ndim), "reduce": reduce, "include_self": include_self}
    updates = source[tuple(map(slice, index.shape))]
    return put_along_axis(base, index, updates, **attrs).reshape(x.shape)


@entry("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter_any(
    x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str = "assign", call: Call
) -> Tensor:
    updates = tensor_of(call, source, x.dtype)
    updates = updates if updates.ndim else updates.broadcast_to(index.shape)
    return _scatter(x, dim, index, updates, "mul" if reduce == "multiply" else reduce)


entry("scatter_add")(lambda x, dim, index, source: _scatter(x, dim, index, source, "add"))


@entry("scatter_reduce.two")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    return _scatter(x, dim, index, source, _REDUCERS[reduce], include_self)


@entry("index_reduce")
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    index = on_axis(index, axis_of(dim, rank := max(x.ndim, 1)), rank)
    source = _at_least_1d(source)
    return _scatter(
        x, dim, index.broadcast_to(source.shape), source, _REDUCERS[reduce], include_self
    )


entry("take")(lambda x, index: gather(_flat(x), index, 0))


@entry("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return _index_put(_flat(x), [_flat(index)], _flat(source), accumulate).reshape(x.shape)


@entry("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shapes(x.shape, mask.shape)
    return selection.compress(x.broadcast_to(shape), mask.broadcast_to(shape), None)


@entry("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The gather refuses a source that is too short. Its first element is for the unmasked ones."""
    mask = mask.broadcast_to(broadcast_shapes(x.shape, mask.shape))
    counts = op("cumsum", _flat(mask).astype("int32")).reshape(mask.shape)
    return op("concat", [x.full(0, (1,)), _flat(source)]).take(counts, 0).where(mask, x)


@entry("masked_scatter_backward")
def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Any:
    source = grad.full(0, tuple(shape))
    return gradients(lambda s, x, mask: _masked_scatter(x, mask, s), [source], grad, [grad, mask])


@entry("nonzero_static")
def _nonzero_static(x: Tensor, *, size: int, fill_value: int) -> Tensor:
    mask = _flat(x).astype(bool)
    if not x.size:
        return mask.astype("int64").full(fill_value, (size, x.ndim))
    found = selection.unravel(selection.true_positions(mask, size + 1)[:size], x.shape, 1)
    return found.where(
        (iota(tracer_of(x), size) < selection.count_true(mask).astype("int64"))[:, None], fill_value
    )


@entry("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, *, output_size: int | None) -> Tensor:
    """The index steps up where each run ends."""
    size = host_number(repeats.sum()) if output_size is None else output_size
    ends = op("cumsum", repeats).where(repeats >= 0, -1)  # which the scatter refuses
    return op("cumsum", op("scatter_add", repeats.full(0, (size + 1,)), ends, repeats.full(1)))[
        :size
    ]


@entry("slice_scatter")
def _slice_scatter(
    x: Tensor, source: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    axis, source = axis_of(dim, x.ndim), source.astype(x.dtype)
    if always_equal(source.shape, x.shape):
        return source
    if step != 1:
        at = iota(tracer_of(x), x.shape[axis])[span(start, end, step)]
        return _index_put(x, [*[None] * axis, at], source, False)
    before = along(x, axis, slice(start or 0))
    after = along(x, axis, slice(before.shape[axis] + source.shape[axis], None))
    return op("concat", [each for each in (before, source, after) if each.shape[axis]], axis=axis)
