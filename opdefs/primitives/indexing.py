"""Primitives that take parts of a tensor, and put them together."""

import itertools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    UNKNOWN,
    Accuracy,
    Array,
    AxesAttr,
    AxisAttr,
    Gradient,
    Input,
    IntListAttr,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    always_equal,
    fixed_dtype,
    require,
    require_shape,
    run_op,
    shapes_agree,
    slice_span,
)

from ..casekit import (
    empty,
    full,
    hard,
    invalid,
    normal,
    ordinary,
    ragged,
    sum_growth,
)
from ..common.shorthand import define
from .common import EXACT, NUMBERS, ORDERED, along, arange, positions_in

_INDICES = Input(
    "indices",
    "Positions along the axis, from 0, in any shape.",
    dtype=fixed_dtype("int64", "int32"),
    domain=lambda call: range(call.x.shape[call.axis]),
)
_INDEXED_AXIS = AxisAttr("axis", "The axis that is indexed.", of="x", default=0)


def _infer_gather(x: TensorMeta, indices: TensorMeta, *, axis: int) -> Shape:
    return x.shape[:axis] + indices.shape + x.shape[axis + 1 :]


def scatter_rule(shape: Shape, indices: Tensor, out_grad: Tensor, axis: int) -> Tensor:
    """The gradient of a gather from this shape."""
    zeros = out_grad.full(0, shape)
    result: Tensor = run_op("placeops::scatter_add", zeros, indices, out_grad, axis=axis)
    return result


def _infer_scatter(x: TensorMeta, indices: TensorMeta, updates: TensorMeta, *, axis: int) -> Shape:
    require_shape("updates", updates, _infer_gather(x, indices, axis=axis), "as gather would give")
    return x.shape


def _scatter_growth(call: SimpleNamespace) -> Array:
    """Each element's sum starts from x, and takes the updates that name it."""
    x, indices = np.moveaxis(call.x, call.axis, 0), call.indices.ravel()
    before, after = call.x.shape[: call.axis], call.x.shape[call.axis + 1 :]
    updates = np.moveaxis(call.updates.reshape(*before, indices.size, *after), call.axis, 0)
    counts, order = np.bincount(indices, minlength=len(x)), np.argsort(indices, kind="stable")
    growth, starts = np.zeros(x.shape), np.cumsum(counts) - counts
    for count in np.unique(counts[counts > 0]):
        rows = np.flatnonzero(counts == count)
        terms = updates[order[starts[rows, None] + np.arange(count)]]
        growth[rows] = sum_growth(np.concatenate([x[rows, None], terms], 1), 1)[:, 0]
    return np.moveaxis(growth, 0, call.axis)


def _scatter_scale(call: SimpleNamespace) -> dict[str, Array]:
    scale = np.abs(call.x, dtype=float)
    np.add.at(scale, (slice(None),) * call.axis + (call.indices,), np.abs(call.updates))
    return {"out": scale + _scatter_growth(call) * np.abs(call.out)}


def slices_of(
    rank: int, *, axes: Shape, starts: Shape, ends: Shape, strides: Shape | None
) -> tuple[slice, ...]:
    """slice's attributes as one Python slice for each axis."""
    steps = strides or (1,) * len(axes)
    cut = dict(zip(axes, map(slice, starts, ends, steps), strict=True))
    return tuple(cut.get(axis, slice(None)) for axis in range(rank))


def ranges_of(shape: Shape, **attrs: Any) -> list[range]:
    """The positions that slice takes along each axis."""
    return [range(n)[each] for n, each in zip(shape, slices_of(len(shape), **attrs), strict=True)]


def _infer_slice(x: TensorMeta, *, axes: Shape, **bounds: Any) -> Shape:
    for name, values in bounds.items():
        require(
            values is None or len(values) == len(axes),
            f"{name} must have one value for each of the axes {axes}, got {values}.",
        )
    require(
        0 not in (bounds["strides"] or ()),
        f"none of the strides may be 0, got {bounds['strides']}.",
    )
    pairs = zip(x.shape, slices_of(x.ndim, axes=axes, **bounds), strict=True)
    return tuple(size if size == UNKNOWN else slice_span(size, item)[1] for size, item in pairs)


def _slice_by_gather(x: Tensor, **attrs: Any) -> Tensor:
    for axis, item in enumerate(slices_of(x.ndim, **attrs)):
        start, count, step = slice_span(x.shape[axis], item)
        if step < 0 or not always_equal(count, x.shape[axis]):
            step = 1 if always_equal(count, 1) else step  # a huge one would overflow
            x = x.take(arange(x, start, start + count * step, step), axis)
    return x


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [each for each in parts if not always_equal(each.shape[axis], 0)] or parts[:1]
    return parts[0] if len(parts) == 1 else run_op("placeops::concat", parts, axis=axis)


def _zero_padded(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    ends = (x.full(0, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in (before, after))
    return concat([next(ends), x, next(ends)], axis)


def _slice_rule(x_shape: Shape, out_grad: Tensor, **attrs: Any) -> Tensor | None:
    if out_grad.size == 0:
        return None
    grad = out_grad
    for axis, item in enumerate(slices_of(len(x_shape), **attrs)):
        start, count, step = slice_span(x_shape[axis], item)
        if step < 0:
            grad, start, step = grad[along(axis, None, None, -1)], start + (count - 1) * step, -step
        span, outer, inner = (count - 1) * step + 1, grad.shape[:axis], grad.shape[axis + 1 :]
        if not always_equal(span, count):  # zeros after each element, and then none after the last
            spaced = _zero_padded(grad.reshape(*outer, count, 1, *inner), axis + 1, 0, step - 1)
            grad = spaced.reshape(*outer, count * step, *inner)[along(axis, span)]
        grad = _zero_padded(grad, axis, start, x_shape[axis] - start - span)
    return grad


def _infer_concat(x: Sequence[TensorMeta], *, axis: int) -> Shape:
    shape = (*x[0].shape[:axis], UNKNOWN, *x[0].shape[axis + 1 :])
    for each in x:
        require(
            shapes_agree(each.shape, (*shape[:axis], UNKNOWN, *shape[axis + 1 :])),
            f"the tensors must agree in every size but that of axis {axis}, "
            f"got {x[0].shape} and {each.shape}.",
        )
        shape = tuple(b if a == UNKNOWN else a for a, b in zip(shape, each.shape, strict=True))
    sizes = [each.shape[axis] for each in x]
    return (*shape[:axis], UNKNOWN if UNKNOWN in sizes else sum(sizes), *shape[axis + 1 :])


def _split_concat(x: Sequence[TensorMeta], *, axis: int) -> Split:
    labels = [None if k == axis else k for k in range(x[0].ndim)]
    return Split({"x": labels, "out": labels})


def _concat_by_gather(x: Sequence[Tensor], *, axis: int) -> Tensor:
    """concat without a kernel: each half is gathered to the full length, and `where` selects."""
    x = [each for each in x if each.shape[axis]] or x[:1]
    if len(x) == 1:
        return x[0]
    x = [_concat_by_gather(half, axis=axis) for half in (x[: len(x) // 2], x[len(x) // 2 :])]
    sizes = [each.shape[axis] for each in x]
    positions = positions_in(range(sum(sizes)))
    first = x[0].take(np.minimum(positions, sizes[0] - 1), axis)
    second = x[1].take(np.maximum(positions - sizes[0], 0), axis)
    return first.where((positions < sizes[0]).reshape(-1, *[1] * (first.ndim - axis - 1)), second)


def cut(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[along(axis, *each)] for each in bounds]


# fmt: off
NAMES = (
    define(
        "gather",
        "The slices of x at the given indices. One out of range is an error, so a device may wait.",
        inputs=[Input("x", "The tensor to read."), _INDICES],
        attrs=[_INDEXED_AXIS],
        outputs=[Output("out", "x's shape, with that of indices in place of the axis.")],
        dtypes=ORDERED,
        infer_shape=_infer_gather,
        accuracy=EXACT,
        gradient=Gradient(rule=lambda x_shape, indices, out_grad, axis: scatter_rule(x_shape, indices, out_grad, axis), widen=False),
        cases=[
            ordinary("rows", x=normal(8, 32), indices=[[7, 0], [3, 3]]),
            ragged("middle_axis", x=normal(2, 5, 19), indices=np.array([4, 0, 1], np.int32), axis=1),
            ragged("one_element", x=normal(3, 5), indices=2, axis=-1),
            empty("no_indices", x=normal(3, 2), indices=[]),
            invalid("index_too_large", "out of range", x=normal(3, 2), indices=[0, 3]),
            invalid("index_negative", "out of range", x=normal(3, 0), indices=[-1]),
        ],
    ),
    define(
        "scatter_add",
        "x, with each slice of updates added at its index: the transpose of gather. 16-bit input is "
        "summed in at least float32. An index out of range is an error, so a device may wait.",
        inputs=[Input("x", "The values to add to; it is not changed."), _INDICES, Input("updates", "In the shape that gather would give.")],
        attrs=[_INDEXED_AXIS],
        dtypes=NUMBERS,
        infer_shape=_infer_scatter,
        accuracy=Accuracy(_scatter_scale, exact_specials=True),
        gradient=Gradient(rule=lambda indices, out_grad, axis: (out_grad, out_grad.take(indices, axis)), widen=False),
        cases=[
            ordinary("rows", x=normal(8, 32), indices=[[7, 0], [3, 3]], updates=normal(2, 2, 32)),
            ragged("middle_axis", x=normal(2, 5, 19), indices=np.array([4, 0, 4], np.int32), updates=normal(2, 3, 19), axis=1),
            ragged("one_element", x=normal(3, 5), indices=2, updates=normal(3), axis=-1),
            hard("one_index_many_times", x=normal(3, 2), indices=[1] * 1000, updates=full(1000, 2, value=1)),
            hard("nan_stays_in_its_row", x=normal(3, 2), indices=[0, 2], updates=[[math.nan, 1], [2, math.inf]]).only(*FLOAT_DTYPES),
            empty("no_indices", x=normal(3, 2), indices=[], updates=normal(0, 2)),
            invalid("index_too_large", "out of range", x=normal(3, 2), indices=[0, 3], updates=normal(2, 2)),
            invalid("index_negative", "out of range", x=normal(3, 0), indices=[-1], updates=normal(1, 0)),
            invalid("updates_shape", "updates must have shape", x=normal(3, 2), indices=[0], updates=normal(2)),
        ],
    ),
    define(
        "slice",
        "A copy of x[start:end:stride] along each of the axes, by Python's rules.",
        attrs=[AxesAttr("axes", "The axes to cut; the others are kept whole.", of="x"), IntListAttr("starts", "The first position on each."), IntListAttr("ends", "The position to stop before, on each."), IntListAttr("strides", "By default, 1.", default=None)],
        outputs=[Output("out", "With the rank of x.")],
        aliases=["strided_slice"],
        dtypes=ORDERED,
        infer_shape=_infer_slice,
        traits=Trait.VIEW | Trait.ALONG_AXES,
        accuracy=EXACT,
        composite=_slice_by_gather,
        gradient=Gradient(rule=_slice_rule, widen=False),
        cases=[
            ordinary("block", x=normal(8, 32), axes=(0, 1), starts=(2, 8), ends=(6, 24)),
            ragged("strided", x=normal(5, 3, 19), axes=(-1, 0), starts=(1, -4), ends=(2**62, -1), strides=(4, 2)),
            ragged("backwards", x=normal(7, 11), axes=(0, 1), starts=(-1, 9), ends=(-2**62, 1), strides=(-1, -3)),
            ragged("everything", x=normal(3, 5), axes=(), starts=(), ends=()),
            empty("start_after_end", x=normal(3, 5), axes=(1,), starts=(4,), ends=(2,)),
            invalid("zero_stride", "may be 0", x=normal(3), axes=(0,), starts=(0,), ends=(2,), strides=(0,)),
            invalid("lengths", "one value for each", x=normal(3), axes=(0,), starts=(0, 1), ends=(2,)),
        ],
    ),
    define(
        "concat",
        "The tensors in x, joined along an axis.",
        inputs=[Input("x", "Tensors that agree in every size but that of the axis.", variadic=True)],
        attrs=[AxisAttr("axis", "The axis to join along.", of="x", default=0)],
        outputs=[Output("out", "Their shape, with the sum of their sizes along the axis.")],
        dtypes=ORDERED,
        infer_shape=_infer_concat,
        traits=Trait.ALONG_AXES,
        split=_split_concat,
        accuracy=EXACT,
        composite=_concat_by_gather,
        gradient=Gradient(rule=lambda x_shape, out_grad, axis: cut(out_grad, axis, [each[axis] for each in x_shape]), widen=False),
        cases=[
            ordinary("rows", x=[normal(4, 32), normal(8, 32)]),
            ragged("middle_axis", x=[normal(2, 1, 7), normal(2, 0, 7), normal(2, 5, 7), normal(2, 3, 7)], axis=1),
            ragged("single_elements", x=[normal(1, 1), normal(1, 1), normal(1, 1)], axis=-1),
            ragged("one_tensor", x=[normal(3, 5)], axis=1),
            hard("many_tensors", x=[normal(2, 1 + k % 3) for k in range(37)], axis=1),
            empty("no_elements", x=[normal(0, 2), normal(0, 3)], axis=1),
            invalid("sizes", "must agree", x=[normal(2, 3), normal(2, 4)]),
            invalid("ranks", "must agree", x=[normal(2, 3), normal(3)]),
        ],
    ),
)
# fmt: on
