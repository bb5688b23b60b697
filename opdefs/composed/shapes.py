"""Ops that change a shape, or repeat a tensor to fill one."""

import math
from collections.abc import Sequence
from typing import Any

from placeops.program import Tensor
from placeops.registry import (
    UNKNOWN,
    AxisAttr,
    Gradient,
    Input,
    IntAttr,
    IntListAttr,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    is_integer,
    product,
    require,
    require_shape,
)

from ..casekit import empty, invalid, normal, ordinary, ragged
from ..common.shorthand import define
from ..primitives.common import EVERY_DTYPE, EXACT, ORDERED
from ..primitives.indexing import concat, cut
from .common import Axes


class _NewAxes(IntListAttr):
    allowed = "an axis, or a list of them"

    def convert(self, value: Any) -> Shape | None:
        return super().convert([value] if is_integer(value) else value)


def _inserted(shape: Shape, axis: int, size: int) -> Shape:
    rank = len(shape) + 1
    require(-rank <= axis < rank, f"axis {axis} cannot be inserted into shape {shape}.")
    return (*shape[: axis % rank], size, *shape[axis % rank :])


def _infer_flatten(x: TensorMeta, *, start_axis: int, stop_axis: int) -> Shape:
    require(start_axis <= stop_axis, f"start_axis {start_axis} is after stop_axis {stop_axis}.")
    joined = product(x.shape[start_axis : stop_axis + 1])
    return (*x.shape[:start_axis], joined, *x.shape[stop_axis + 1 :])


def _infer_squeeze(x: TensorMeta, *, axis: Shape) -> Shape:
    axes = axis or range(x.ndim)
    require(
        all(x.shape[k] != UNKNOWN for k in axes),
        f"the result's rank depends on an unknown size of x {x.shape}.",
    )
    return tuple(size for k, size in enumerate(x.shape) if size != 1 or k not in axes)


def _infer_unsqueeze(x: TensorMeta, *, axis: Shape) -> Shape:
    shape = x.shape
    for each in axis:
        shape = _inserted(shape, each, 1)
    return shape


_RESHAPE = {
    "composite": lambda x, **_: x,  # a composite's result is reshaped to what InferShape says
    "gradient": Gradient(rule=lambda out_grad: out_grad, widen=False),
    "outputs": [Output("out", "The elements of x, in the same order.")],
    "dtypes": EVERY_DTYPE,
    "traits": Trait.VIEW,
    "returns_view": True,
    "widen": False,
    "accuracy": EXACT,
}


def _aligned(shape: Shape, repeat_times: Shape) -> list[tuple[int, int]]:
    """Each axis's repeats and size, with 1s before the shorter list."""
    rank = max(len(shape), len(repeat_times))
    repeats, sizes = ((1,) * (rank - len(each)) + each for each in (repeat_times, shape))
    return list(zip(repeats, sizes, strict=True))


def _tile(x: Tensor, *, repeat_times: Shape) -> Tensor:
    """Tiles one axis at a time, so that no tensor's rank is above 3."""
    pairs = _aligned(x.shape, repeat_times)
    for axis, (repeats, _) in reversed(list(enumerate(pairs))):
        outer = math.prod(size for _, size in pairs[:axis])
        inner = x.size // max(outer, 1)
        x = x if repeats == 1 else x.reshape(outer, 1, inner).broadcast_to((outer, repeats, inner))
    return x


def _tile_rule(x_shape: Shape, out_grad: Tensor, repeat_times: Shape) -> Tensor | None:
    if not out_grad.size:
        return None
    outer = 1
    for repeats, size in _aligned(x_shape, repeat_times):
        out_grad = out_grad if repeats == 1 else out_grad.reshape(outer, repeats, -1).sum(1)
        outer *= size
    return out_grad


def _infer_stack(x: Sequence[TensorMeta], *, axis: int) -> Shape:
    shape = x[0].shape
    for each in x:
        shape = require_shape("each tensor", each, shape, "that of the first")
    return _inserted(shape, axis, len(x))


def _split_stack(x: Sequence[TensorMeta], *, axis: int) -> Split:
    labels: list[int | None] = list(range(x[0].ndim))
    axis %= x[0].ndim + 1
    return Split({"x": labels, "out": [*labels[:axis], None, *labels[axis:]]})


def _stack(x: Sequence[Tensor], *, axis: int) -> Tensor:
    parts = [each.reshape(_inserted(each.shape, axis, 1)) for each in x]
    return concat(parts, axis % parts[0].ndim)


# fmt: off
NAMES = (
    define(
        "flatten", "x with the axes from start_axis to stop_axis joined. It may be a view.",
        like=_RESHAPE, attrs=[AxisAttr("start_axis", "The first axis to join.", of="x", default=0), AxisAttr("stop_axis", "The last axis to join.", of="x", default=-1)],
        infer_shape=_infer_flatten,
        cases=[
            ordinary("middle", x=normal(2, 4, 8, 3), start_axis=1, stop_axis=-2),
            empty("no_elements", x=normal(2, 0)),
            invalid("order", "is after", x=normal(2, 3), start_axis=1, stop_axis=0),
        ],
    ),
    define(
        "squeeze", "x without those of the axes that have size 1. It may be a view.",
        like=_RESHAPE, attrs=[Axes("axis", "By default, all.", of="x", default=())],
        infer_shape=_infer_squeeze,
        cases=[ordinary("all", x=normal(1, 4, 1)), ragged("some", x=normal(1, 3, 1), axis=(-1, 1))],
    ),
    define(
        "unsqueeze", "x with axes of size 1 inserted, one after another. It may be a view.",
        like=_RESHAPE, attrs=[_NewAxes("axis", "Each counts in the shape that it makes.")],
        infer_shape=_infer_unsqueeze,
        cases=[ordinary("ends", x=normal(4, 8), axis=(0, -1)), invalid("axis", "cannot be inserted", x=normal(2), axis=2)],
    ),
    define(
        "tile", "x repeated along each axis, as by numpy.tile.",
        _tile,
        gradient=Gradient(rule=_tile_rule),
        attrs=[IntListAttr("repeat_times", "How often along each axis, aligned at the last.", minimum=0)],
        outputs=[Output("out", "Each size of x times its repeats.")],
        dtypes=ORDERED, widen=False, accuracy=EXACT,
        infer_shape=lambda x, repeat_times: tuple(map(product, _aligned(x.shape, repeat_times))),
        cases=[
            ordinary("more_axes", x=normal(4, 8), repeat_times=(2, 1, 3)),
            ragged("fewer_axes", x=normal(2, 3, 5), repeat_times=(3, 2)),
            empty("no_repeats", x=normal(2, 3), repeat_times=(2, 0)),
        ],
    ),
    define(
        "stack", "The tensors in x, joined along a new axis.",
        _stack,
        lambda x_shape, out_grad, axis: cut(out_grad, axis % out_grad.ndim, [1] * len(x_shape)),
        inputs=[Input("x", "Tensors of one shape.", variadic=True)], attrs=[IntAttr("axis", "An axis of the result.", default=0)],
        outputs=[Output("out", "Their shape, with their number inserted at the axis.")],
        dtypes=ORDERED, widen=False, infer_shape=_infer_stack, split=_split_stack, accuracy=EXACT,
        cases=[
            ordinary("last_axis", x=[normal(4, 8)] * 3, axis=-1),
            ragged("scalars", x=[normal(), normal()]),
            invalid("shapes", "must have shape", x=[normal(2), normal(3)]),
        ],
    ),
)
# fmt: on
