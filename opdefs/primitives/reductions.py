"""Primitives that reduce over axes. 16-bit input is summed in at least float32."""

import math
from types import SimpleNamespace
from typing import Any

from placeops.program import Tensor
from placeops.registry import (
    COMPLEX_DTYPES,
    FLOAT_DTYPES,
    INT_DTYPES,
    Accuracy,
    Array,
    AxesAttr,
    AxisAttr,
    BoolAttr,
    DTypeAttr,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    fixed_dtype,
    require,
)

from ..casekit import (
    empty,
    hard,
    invalid,
    normal,
    ordinary,
    planted,
    ragged,
    sum_error_scale,
    toward_limit,
    uniform,
)
from ..common.shorthand import define
from .common import EXACT, NUMBERS, NUMBERS_OR_MASKS, only_for

REDUCED = Output("out", "x's shape without the reduced axes, unless they are kept.")


def infer_shape(x: TensorMeta, *, axes: Shape, keep_dims: bool) -> Shape:
    sizes = enumerate(x.shape)
    return tuple(
        1 if axis in axes else size for axis, size in sizes if keep_dims or axis not in axes
    )


def _split_others(x: TensorMeta, *, axes: Shape, keep_dims: bool) -> Split:
    labels = [None if axis in axes else axis for axis in range(x.ndim)]
    return Split({"x": labels, "out": [each for each in labels if keep_dims or each is not None]})


def _split_sum(x: TensorMeta, *, axes: Shape, keep_dims: bool) -> Split:
    out = _split_others(x, axes=axes, keep_dims=keep_dims).axes["out"]
    return Split({"x": range(x.ndim), "out": out}, sums=["out"])


def _sum_scale(call: SimpleNamespace) -> dict[str, Array]:
    return {"out": sum_error_scale(call.x, call.axes, keepdims=call.keep_dims)}


def _mean_scale(call: SimpleNamespace) -> dict[str, Array]:
    count = math.prod(call.x.shape[axis] for axis in call.axes)
    return {"out": _sum_scale(call)["out"] / max(count, 1)}


_CASES = [
    ordinary("last_axis", x=normal(4, 64), axes=(-1,)),
    ordinary("first_axis", x=normal(64, 32), axes=(0,), keep_dims=True),
    ragged("apart", x=normal(3, 67, 5, 7), axes=(3, 1), keep_dims=True),
    ragged("everything", x=normal(5, 7, 3), axes=(0, 1, 2)),
    ragged("no_axes", x=normal(5, 3), axes=()),
    *only_for(
        FLOAT_DTYPES,
        hard("long_rows", x=uniform(2, 20011, low=0.5), axes=(1,)),
        hard("long_columns", x=uniform(5003, 3, low=0.5), axes=(0,)),
        hard("hugely_negative", x=toward_limit(uniform(3, 5, high=-0.5), 0.8), axes=(1,)),
        hard("infinities", x=[[-math.inf, -math.inf], [1, math.inf]], axes=(1,)),
        hard("nan", x=planted(normal(3, 37), (1, 20), math.nan), axes=(1,)),
        hard("nan_in_column", x=planted(normal(5, 19), (1, 3), math.nan), axes=(0,)),
    ),
    hard("all_negative", x=uniform(3, 21, low=-9, high=-1), axes=(1,)),
    hard("beyond_float64", x=[[2**60, 1], [-(2**60), -3]], axes=(1,)).only("int64"),
    hard("wraps_around", x=[[2**31 - 1, 2**31 - 2]], axes=(1,)).only("int32"),
    empty("no_terms", x=normal(2, 0), axes=(1,)),
    empty("no_results", x=normal(0, 3), axes=(1,)),
    invalid("axis", "names axis 2", x=normal(2, 3), axes=(2,)),
]


_REDUCTION = {
    "attrs": [
        AxesAttr("axes", "The axes to reduce; an empty list reduces none.", of="x"),
        BoolAttr("keep_dims", "Keep the axes, with size 1.", default=False),
    ],
    "outputs": [REDUCED],
    "traits": Trait.REDUCTION | Trait.ALONG_AXES,
    "infer_shape": infer_shape,
    "split": _split_others,
    "cases": _CASES,
}


def _sum_rule(x_shape: Shape, out_grad: Tensor, axes: Shape) -> Tensor:
    return out_grad.reshape([1 if axis in axes else n for axis, n in enumerate(x_shape)])


def _mean_rule(x_shape: Shape, out_grad: Tensor, axes: Shape) -> Tensor:
    return _sum_rule(x_shape, out_grad, axes) / max(math.prod(x_shape[axis] for axis in axes), 1)


def _max_rule(x: Tensor, out: Tensor, out_grad: Tensor, axes: Shape) -> Tensor:
    """reduce_max's gradient. Elements that tie for the maximum share it equally."""
    is_top = x == _sum_rule(x.shape, out, axes)
    ties = x.constant(1).where(is_top, 0).sum(axes, keepdims=True)
    return (_sum_rule(x.shape, out_grad, axes) / ties).where(is_top, 0)


def _infer_argmax(x: TensorMeta, *, axis: int | None, keepdim: bool, dtype: str) -> TensorMeta:
    axes = tuple(range(x.ndim)) if axis is None else (axis,)
    length = math.prod(x.shape[each] for each in axes)
    require(length, f"there is no position among no elements; x has shape {x.shape}.")
    require(dtype == "int64" or length <= 2**31, f"int32 cannot index {length} elements.")
    return TensorMeta(infer_shape(x, axes=axes, keep_dims=keepdim), dtype)


def _split_argmax(x: TensorMeta, *, axis: int | None, keepdim: bool, dtype: str) -> Split:
    axes = tuple(range(x.ndim)) if axis is None else (axis,)
    return _split_others(x, axes=axes, keep_dims=keepdim)


ARG_REDUCTION: dict[str, Any] = {
    "attrs": [
        AxisAttr("axis", "By default, x is taken as flat.", of="x", default=None),
        BoolAttr("keepdim", "Keep the axis, with size 1.", default=False),
        DTypeAttr("dtype", "The result's dtype.", choices=INT_DTYPES, default="int64"),
    ],
    "outputs": [
        Output(
            "out",
            "Positions from 0, in x's shape without the axis.",
            dtype=fixed_dtype("int64", "int32"),
        )
    ],
    "dtypes": NUMBERS,
    "traits": Trait.REDUCTION,
    "infer_shape": _infer_argmax,
    "split": _split_argmax,
    "accuracy": EXACT,
}

# fmt: off
NAMES = (
    define("reduce_sum", "The sum; 0 of nothing.", like=_REDUCTION, rule=_sum_rule, widen=False, split=_split_sum, dtypes=NUMBERS + COMPLEX_DTYPES, accuracy=Accuracy(_sum_scale, exact_specials=True)),
    define("reduce_mean", "The mean; 0 of nothing.", like=_REDUCTION, rule=_mean_rule, accuracy=Accuracy(_mean_scale, exact_specials=True)),
    define("reduce_max", "The maximum, or NaN if there is one; of nothing, the dtype's lowest value.", like=_REDUCTION, rule=_max_rule, dtypes=NUMBERS_OR_MASKS, accuracy=EXACT),
    define(
        "argmax",
        "The position of the first NaN, or else of the first maximum.",
        like=ARG_REDUCTION,
        cases=[
            ordinary("last_axis", x=normal(4, 64), axis=-1),
            ragged("middle_axis", x=normal(3, 67, 5), axis=1, keepdim=True, dtype="int32"),
            ragged("flat", x=normal(5, 7, 3)),
            hard("long_rows", x=normal(2, 20011), axis=1),
            hard("ties", x=[[1, 3, 3, 0], [-2, -2, -2, -2]], axis=1),
            hard("nan", x=[[1, math.nan, math.inf, math.nan], [-math.inf] * 4], axis=1).only(*FLOAT_DTYPES),
            hard("beyond_float64", x=[2**60, 2**60 + 1]).only("int64"),
            empty("no_results", x=normal(0, 3), axis=1),
            invalid("no_terms", "no elements", x=normal(2, 0), axis=1),
        ],
    ),
)
# fmt: on
