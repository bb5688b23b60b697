"""Primitives that reduce over axes. 16-bit input is summed in at least float32."""

import math
from collections.abc import Callable
from types import SimpleNamespace

from placeops.registry import (
    FLOAT_DTYPES,
    Accuracy,
    Array,
    AxesAttr,
    BoolAttr,
    Input,
    Output,
    Shape,
    Split,
    TensorMeta,
    register_op,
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


def _sum_scale(call: SimpleNamespace) -> Array:
    return sum_error_scale(call.x, call.axes, keepdims=call.keep_dims)


def _mean_scale(call: SimpleNamespace) -> Array:
    return _sum_scale(call) / max(math.prod(call.x.shape[axis] for axis in call.axes), 1)


_CASES = [
    ordinary("last_axis", x=normal(4, 64), axes=(-1,)),
    ordinary("first_axis", x=normal(64, 32), axes=(0,), keep_dims=True),
    ragged("apart", x=normal(3, 67, 5, 7), axes=(3, 1), keep_dims=True),
    ragged("everything", x=normal(5, 7, 3), axes=(0, 1, 2)),
    ragged("no_axes", x=normal(5, 3), axes=()),
    hard("long_rows", x=uniform(2, 20011, low=0.5), axes=(1,)),
    hard("long_columns", x=uniform(5003, 3, low=0.5), axes=(0,)),
    hard("all_negative", x=uniform(3, 21, low=-9, high=-1), axes=(1,)),
    hard("hugely_negative", x=toward_limit(uniform(3, 5, high=-0.5), 0.8), axes=(1,)),
    hard("infinities", x=[[-math.inf, -math.inf], [1, math.inf]], axes=(1,)),
    hard("nan", x=planted(normal(3, 37), (1, 20), math.nan), axes=(1,)),
    hard("nan_in_column", x=planted(normal(5, 19), (1, 3), math.nan), axes=(0,)),
    empty("no_terms", x=normal(2, 0), axes=(1,)),
    empty("no_results", x=normal(0, 3), axes=(1,)),
    invalid("axis", "names axis 2", x=normal(2, 3), axes=(2,)),
]


def _register(
    name: str,
    doc: str,
    error_scale: Callable[[SimpleNamespace], Array],
    split: Callable[..., Split] = _split_others,
) -> str:
    return register_op(
        name,
        doc=doc,
        inputs=[Input("x")],
        attrs=[
            AxesAttr("axes", of="x"),
            BoolAttr("keep_dims", "Keep the axes, with size 1.", default=False),
        ],
        outputs=[Output("out")],
        dtypes=FLOAT_DTYPES,
        infer_shape=infer_shape,
        split=split,
        cases=_CASES,
        accuracy=Accuracy(lambda call: {"out": error_scale(call)}, exact_specials=True),
    ).name


NAMES = (
    _register("reduce_sum", "The sum; 0 of nothing.", _sum_scale, _split_sum),
    _register("reduce_mean", "The mean; 0 of nothing.", _mean_scale),
    _register("reduce_max", "The maximum, or NaN if there is one; -inf of nothing.", lambda _: 0.0),
)
