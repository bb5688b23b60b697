"""Ops that rearrange values."""

import math
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    UNKNOWN,
    AxisAttr,
    Input,
    IntAttr,
    IntListAttr,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    always_equal,
    broadcast_shapes,
    fixed_dtype,
    is_integer,
    require,
    require_rank,
)

from ..casekit import empty, hard, invalid, normal, ordinary, ragged
from ..common.shorthand import define
from ..primitives.common import EVERY_DTYPE, EXACT, ORDERED, arange
from ..primitives.indexing import concat, cut, scatter_rule
from .common import Axes, call

_MAX_PARTS = 10_000


class _Sections(IntListAttr):
    allowed = f"a number of equal parts up to {_MAX_PARTS}, or a list of sizes"

    def convert(self, value: Any) -> Any:
        if is_integer(value):
            return int(value) if 0 < value <= _MAX_PARTS else None
        return super().convert(value) or None


def _sizes(length: int, sections: int | Shape) -> list[int]:
    if isinstance(sections, int):
        fits = length == UNKNOWN or length % sections == 0
        require(fits, f"an axis of {length} cannot be cut into {sections} equal parts.")
        return [length // sections] * sections
    rest = length - sum(size for size in sections if size != -1)
    fits = length == UNKNOWN or (rest >= 0 if -1 in sections else rest == 0)
    require(
        fits and sections.count(-1) < 2, f"num_or_sections {sections} do not add up to {length}."
    )
    return [rest if size == -1 and length != UNKNOWN else size for size in sections]


def _infer_split(x: TensorMeta, *, num_or_sections: int | Shape, axis: int) -> list[Shape]:
    sizes = _sizes(x.shape[axis], num_or_sections)
    return [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sizes]


def _split(x: Tensor, *, num_or_sections: int | Shape, axis: int) -> list[Tensor]:
    return cut(x, axis, _sizes(x.shape[axis], num_or_sections))


def _flip(x: Tensor, *, axis: Shape) -> Tensor:
    return x[tuple(slice(None, None, -1 if k in axis else 1) for k in range(x.ndim))]


def _split_flip(x: TensorMeta, *, axis: Shape) -> Split:
    labels = [None if k in axis else k for k in range(x.ndim)]
    return Split({"x": labels, "out": labels})


def triangle(x: Tensor, diagonal: int, *, upper: bool) -> Tensor:
    """The mask of a triangle of x's last two axes, made on the device from two vectors."""
    rows, columns = x.shape[-2:]
    dtype = "float32" if rows + columns <= 2**24 else "int64"  # a device may have no integers
    diagonal = min(max(diagonal, -(2**40)), 2**40)
    edge = arange(x, diagonal, diagonal + rows, dtype=dtype)[:, None]
    column = arange(x, 0, columns, dtype=dtype)
    return column >= edge if upper else column <= edge


def _infer_triangle(x: TensorMeta, *, diagonal: int) -> Shape:
    require_rank("x", x, at_least=2)
    return x.shape


def _register_triangle(name: str, *, upper: bool) -> str:
    def keep(x: Tensor, diagonal: int) -> Tensor:
        return x.where(triangle(x, diagonal, upper=upper), 0)

    return define(
        name,
        f"The matrices in x, with 0 {'below' if upper else 'above'} a diagonal.",
        keep,
        lambda out_grad, diagonal: keep(out_grad, diagonal),
        inputs=[Input("x", "[..., rows, columns].")],
        attrs=[IntAttr("diagonal", "0 is the main one, and 1 the next above.", default=0)],
        dtypes=ORDERED,
        widen=False,
        infer_shape=_infer_triangle,
        split=lambda x, diagonal: Split(dict.fromkeys(["x", "out"], range(x.ndim - 2))),
        accuracy=EXACT,
        cases=[
            ragged("wide", x=normal(2, 5, 7), diagonal=1),
            hard("far_diagonal", x=normal(3, 2), diagonal=-(2**62)),
            hard("hides_nan", x=[[1, math.nan], [math.inf, 2]]).only(*FLOAT_DTYPES),
            empty("no_elements", x=normal(2, 0)),
            invalid("vector", "rank 2", x=normal(3)),
        ],
    )


def _infer_take_along(arr: TensorMeta, indices: TensorMeta, *, axis: int) -> Shape:
    require(
        arr.ndim == indices.ndim,
        f"indices must have the rank of arr {arr.shape}, got shape {indices.shape}.",
    )
    return broadcast_shapes((*arr.shape[:axis], 1, *arr.shape[axis + 1 :]), indices.shape)


def _split_take_along(arr: TensorMeta, indices: TensorMeta, *, axis: int) -> Split:
    every = range(arr.ndim)
    return Split({"arr": [None if k == axis else k for k in every], "indices": every, "out": every})


def flat_indices(shape: Shape, indices: Tensor, axis: int, corner: Shape | None = None) -> Tensor:
    """Indices into the flat array. On the other axes they cover it, or a `corner` of that shape.

    Offsets along `axis` are gathered, which refuses a bad index.
    """
    strides = [math.prod(shape[k + 1 :]) or 1 for k in range(len(shape))]
    shape = (*corner[:axis], shape[axis], *corner[axis + 1 :]) if corner else shape
    offsets = [arange(indices, 0, n * step, step) for n, step in zip(shape, strides, strict=True)]
    flat = offsets[axis].take(indices, 0)
    for k, each in enumerate(offsets):
        if k != axis and not always_equal(shape[k], 1):
            flat = flat + each.reshape(shape[k], *[1] * (len(shape) - k - 1))
    return flat


def take_along_rule(arr_shape: Shape, indices: Tensor, out_grad: Tensor, axis: int) -> Tensor:
    flat = flat_indices(arr_shape, indices, axis)
    return scatter_rule((math.prod(arr_shape),), flat, out_grad, 0)


# fmt: off
NAMES = (
    define(
        "split",
        "x cut along an axis, as a tuple of copies.",
        _split,
        lambda out_grad, axis: concat(out_grad, axis),
        attrs=[_Sections("num_or_sections", "One size may be -1, for the rest.", minimum=-1), AxisAttr("axis", "The axis to cut.", of="x", default=0)],
        outputs=[Output("out", "The parts, in order.", variadic=True)],
        dtypes=ORDERED,
        infer_shape=_infer_split,
        traits=Trait.ALONG_AXES,
        accuracy=EXACT,
        widen=False,
        cases=[
            ordinary("halves", x=normal(8, 32), num_or_sections=2),
            ragged("sizes", x=normal(3, 11, 5), num_or_sections=(2, -1, 0, 1), axis=1),
            ragged("one_part", x=normal(3, 5), num_or_sections=1, axis=-1),
            empty("no_elements", x=normal(0, 4), num_or_sections=2, axis=1),
            invalid("unequal", "equal parts", x=normal(5), num_or_sections=2),
            invalid("sum", "do not add up", x=normal(5), num_or_sections=(2, 2)),
        ],
    ),
    define(
        "flip", "A copy of x, reversed along the axes.",
        _flip,
        lambda out_grad, axis: _flip(out_grad, axis=axis),
        attrs=[Axes("axis", "The axes to reverse.", of="x")],
        dtypes=ORDERED, widen=False, infer_shape=lambda x, axis: x.shape, split=_split_flip, traits=Trait.VIEW | Trait.ALONG_AXES, accuracy=EXACT,
        cases=[ragged("two_axes", x=normal(3, 2, 7), axis=(-1, 0)), empty("no_elements", x=normal(2, 0), axis=1)],
    ),
    _register_triangle("triu", upper=True),
    _register_triangle("tril", upper=False),
    define(
        "take_along_axis", "As NumPy's: along the other axes, arr and indices broadcast. An index out of range is an error.",
        lambda arr, indices, axis: arr.reshape(arr.size).take(flat_indices(arr.shape, indices, axis), 0),
        take_along_rule,
        inputs=[Input("arr", "The values to choose from."), Input("indices", "Positions along the axis, from 0, with the rank of arr.", dtype=fixed_dtype("int64", "int32"), domain=lambda call: range(call.arr.shape[call.axis]))],
        attrs=[AxisAttr("axis", "The axis that is indexed.", of="arr")],
        outputs=[Output("out", "The size of indices along the axis, and the broadcast sizes elsewhere.")],
        dtypes=ORDERED, widen=False, infer_shape=_infer_take_along, split=_split_take_along, accuracy=EXACT,
        cases=[
            ordinary("rows", arr=normal(2, 8), indices=[[7, 0, 0], [3, 1, 2]], axis=-1),
            ragged("broadcast", arr=normal(1, 5, 3), indices=np.array([[[4]], [[1]]], np.int32), axis=1),
            empty("no_indices", arr=normal(1, 3), indices=[[]], axis=1),
            invalid("index_in_next_row", "out of range", arr=normal(2, 3), indices=[[3], [0]], axis=1),
            invalid("ranks", "the rank of arr", arr=normal(2, 3), indices=[0], axis=1),
        ],
    ),
    define(
        "stop_gradient",
        "x, as a constant for derivatives. It may be a view.",
        lambda x: call("reshape", x, shape=x.shape),
        widen=False,
        dtypes=EVERY_DTYPE,
        infer_shape=lambda x: x,
        traits=Trait.ELEMENTWISE,
        returns_view=True,
        stop_gradient=True,
        accuracy=EXACT,
        cases=[ordinary("matrix", x=normal(4, 8))],
    ),
)
# fmt: on
