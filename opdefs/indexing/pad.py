"""pad: extend each axis at both ends."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    UNKNOWN,
    Accuracy,
    Array,
    ChoiceAttr,
    FloatAttr,
    Gradient,
    Input,
    IntListAttr,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    register_op,
    require,
)

from ..casekit import empty, hard, invalid, normal, ordinary, ragged, summation_growth
from ..primitives.common import EVERY_INTEGER, EXACT, ORDERED, positions_in
from ..primitives.indexing import scatter_rule
from ..primitives.movement import require_representable


def pairs(paddings: Shape) -> list[tuple[int, int]]:
    return list(zip(paddings[::2], paddings[1::2], strict=True))


def sources(size: int, before: int, after: int, mode: str) -> Array:
    """The position in x of each element along one axis of the result."""
    positions = positions_in(range(-before, size + after))
    if mode == "circular":
        return positions % size
    if mode == "replicate" or size == 1:
        return positions.clip(0, size - 1)
    return size - 1 - abs(positions % (2 * size - 2) - (size - 1))


def infer_shape(x: TensorMeta, *, paddings: Shape, pad_value: float, mode: str) -> Shape:
    require(
        len(paddings) == 2 * x.ndim,
        f"paddings must have two sizes for each axis of x {x.shape}, got {paddings}.",
    )
    require_representable("pad_value", pad_value, x.dtype)
    added = list(zip(x.shape, map(sum, pairs(paddings)), strict=True))
    require(
        mode == "constant" or all(size or not extra for size, extra in added),
        f"mode {mode!r} cannot extend an empty axis of x {x.shape}.",
    )
    return tuple(size if size == UNKNOWN else size + extra for size, extra in added)


def split(x: TensorMeta, *, paddings: Shape, **_: Any) -> Split:
    labels = [None if any(pair) else axis for axis, pair in enumerate(pairs(paddings))]
    return Split({"x": labels, "out": labels})


def _rule(x_shape: Shape, out_grad: Tensor, paddings: Shape, mode: str) -> Tensor:
    axes = list(zip(x_shape, pairs(paddings), strict=True))
    if mode == "constant":
        return out_grad[tuple(slice(before, before + size) for size, (before, _) in axes)]
    for axis, (size, pair) in enumerate(axes):
        if any(pair):
            shape = (*x_shape[: axis + 1], *out_grad.shape[axis + 1 :])
            indices = out_grad.constant(sources(size, *pair, mode))
            out_grad = scatter_rule(shape, indices, out_grad, axis)
    return out_grad


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    if call.mode == "constant":
        return {"x_grad": 0.0}
    scale, terms = np.abs(call.out_grad), 1
    for axis, (before, after) in enumerate(pairs(call.paddings)):
        if before or after:
            size = scale.shape[axis] - before - after
            indices = sources(size, before, after, call.mode)
            sums = np.zeros((size, *np.moveaxis(scale, axis, 0).shape[1:]))
            np.add.at(sums, indices, np.moveaxis(scale, axis, 0))
            scale, terms = np.moveaxis(sums, 0, axis), terms * int(np.bincount(indices).max())
    return {"x_grad": scale * (1 + summation_growth(terms))}


# fmt: off
_CASES = [
    ordinary("constant", x=normal(2, 4, 8), paddings=(0, 0, 1, 2, 3, 0), pad_value=1),
    *(ragged(mode, x=normal(3, 5), paddings=(1, 0, 2, 3), mode=mode) for mode in ("reflect", "replicate", "circular")),
    hard("reflect_more_than_once", x=normal(1, 3), paddings=(2, 1, 7, 5), mode="reflect"),
    hard("infinity", x=[math.nan, 1], paddings=(1, 1), pad_value=-math.inf).only(*FLOAT_DTYPES),
    empty("only_padding", x=normal(0, 2), paddings=(1, 1, 0, 1)),
    invalid("nothing_to_repeat", "empty axis", x=normal(0), paddings=(1, 0), mode="replicate"),
    invalid("length", "two sizes for each axis", x=normal(2, 3), paddings=(1, 1)),
    invalid("negative", "paddings must be", x=normal(3), paddings=(-1, 0)),
    invalid("fraction", "cannot hold", x=normal(3), paddings=(1, 0), pad_value=0.5).only(*EVERY_INTEGER),
]
# fmt: on

register_op(
    "pad",
    traits=Trait.PURE,
    doc="A copy of x, extended at both ends of each axis.",
    inputs=[Input("x", "Any shape.")],
    attrs=[
        IntListAttr("paddings", "Before axis 0, after it, before axis 1, and so on.", minimum=0),
        FloatAttr("pad_value", "For the mode constant.", default=0, finite=False),
        ChoiceAttr(
            "mode",
            "reflect does not repeat the edge.",
            choices=["constant", "reflect", "replicate", "circular"],
            default="constant",
        ),
    ],
    outputs=[Output("out", "Each size of x plus its two paddings.")],
    dtypes=ORDERED,
    infer_shape=infer_shape,
    split=split,
    cases=_CASES,
    accuracy=EXACT,
    gradient=Gradient(rule=_rule, accuracy=Accuracy(_grad_error_scale)),
)
