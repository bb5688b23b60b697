"""cos_sim: the cosine of the angle between matching rows."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import (
    FLOAT_DTYPES,
    UNKNOWN,
    Accuracy,
    Array,
    Gradient,
    Input,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    register_op,
    require,
    require_rank,
    shapes_agree,
    sizes_agree,
)

from ..casekit import (
    WIDE_RANGE,
    empty,
    full,
    hard,
    invalid,
    normal,
    one_of,
    ordinary,
    planted,
    ragged,
    random_shape,
    random_size,
    sum_growth,
    toward_limit,
    uniform,
)


def infer_shape(x: TensorMeta, y: TensorMeta) -> Shape:
    require_rank("x", x, at_least=2)
    shapes = f"got x {x.shape} and y {y.shape}"
    require(
        y.ndim == x.ndim and shapes_agree(x.shape[1:], y.shape[1:]),
        f"x and y must agree in rank and in every size but the first, {shapes}.",
    )
    rows, y_rows = x.shape[0], y.shape[0]
    require(y_rows == 1 or sizes_agree(rows, y_rows), f"y must have x's rows or 1 row, {shapes}.")
    return (y_rows if rows == UNKNOWN and y_rows != 1 else rows, 1)


def split(x: TensorMeta, y: TensorMeta) -> Split:
    return Split({"x": ["rows"], "y": ["rows"], "out": ["rows"]})


def _unit_sizes(tensor: Array) -> tuple[Array, Array]:
    """|row| / ‖row‖ and 1 / ‖row‖, both 0 for a zero row."""
    rows = np.abs(tensor).reshape(len(tensor), math.prod(tensor.shape[1:]))
    peak = rows.max(1, keepdims=True, initial=0.0)
    rows = rows / np.where(peak == 0, 1, peak)
    norm = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(peak == 0, 1, norm), np.where(peak == 0, 0, 1 / norm / peak)


def _growth(x: Array, y: Array) -> Array:
    """Of the product's sum, or of the norms', whose roots halve their errors."""
    norms = (sum_growth(x * x, 1) + sum_growth(y * y, 1)) / 2
    return 1 + np.maximum(sum_growth(x * y, 1), norms)


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    x, y = _unit_sizes(call.x)[0], _unit_sizes(call.y)[0]
    return {"out": (x * y).sum(1, keepdims=True) * _growth(x, y)}


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    (x, x_inverse), (y, y_inverse) = _unit_sizes(call.x), _unit_sizes(call.y)
    growth = _growth(x, y)
    cosine, weight = (x * y).sum(1, keepdims=True) * growth, np.abs(call.out_grad) * growth
    x_scale, y_scale = weight * (y + cosine * x) * x_inverse, weight * (x + cosine * y) * y_inverse
    if len(y) != len(x):
        y_scale = y_scale.sum(0)
    return {"x_grad": x_scale.reshape(call.x.shape), "y_grad": y_scale.reshape(call.y.shape)}


def _ramp(rng: Any, dtype: Any) -> Array:
    return np.linspace(-3, 5, 200 * 24).reshape(200, 24) ** 3


def _every_scale(rng: Any, dtype: Any) -> Array:
    return rng.standard_normal((15, 20)) * np.logspace(-35, 35, 15)[:, None]


# fmt: off
_CASES = [
    ordinary("rows", x=normal(8, 64), y=normal(8, 64)),
    ordinary("broadcast", x=normal(16, 32), y=normal(1, 32)),
    ordinary("rank3", x=normal(4, 2, 8), y=normal(4, 2, 8)),
    ragged("odd", x=normal(7, 37), y=normal(7, 37)),
    ragged("short", x=normal(41, 3), y=normal(41, 3)),
    ragged("long", x=normal(2, 4099, mean=1), y=normal(2, 4099, mean=1)),
    ragged("rank4_broadcast", x=normal(5, 3, 2, 3), y=normal(1, 3, 2, 3)),
    ragged("many_rows_broadcast", x=normal(531, 5, mean=1), y=normal(1, 5)),
    ragged("one_row", x=normal(1, 5), y=normal(1, 5)),
    hard("one_column", x=normal(5, 1), y=normal(5, 1)),
    hard("with_itself", x=_ramp, y=_ramp),
    hard("nearly_parallel", x=normal(6, 48, mean=20), y=normal(6, 48, mean=20)),
    hard("small", x=normal(4, 8, std=1e-3), y=normal(4, 8, std=1e-3)),
    hard("squares_overflow", x=toward_limit(normal(4, 24), 0.6), y=toward_limit(normal(4, 24), 0.6)),
    hard("squares_underflow", x=toward_limit(normal(4, 24), -0.6), y=toward_limit(normal(4, 24), -0.6)),
    hard("norm_overflows", x=toward_limit(uniform(4, 24), 1), y=normal(1, 24)),
    hard("opposite_scales", x=toward_limit(normal(4, 24), -0.8), y=toward_limit(normal(1, 24), 0.8)),
    hard("scale_per_row", x=_every_scale, y=normal(15, 20)).only(*WIDE_RANGE),
    hard("zero_rows", x=planted(normal(4, 9), 1, 0), y=planted(normal(4, 9), slice(1, 3), 0)),
    hard("zero_row_broadcast", x=planted(normal(4, 9), 2, 0), y=normal(1, 9)),
    hard("zero_y_broadcast", x=normal(4, 9), y=full(1, 9, value=0)),
    hard("not_finite", x=planted(normal(4, 9), (0, 2), np.nan), y=planted(normal(4, 9), (2, 8), np.inf)),
    empty("no_rows", x=normal(0, 3), y=normal(0, 3)),
    empty("no_rows_broadcast", x=normal(0, 3), y=normal(1, 3)),
    empty("no_columns", x=normal(2, 0), y=normal(2, 0)),
    invalid("rank1", "rank 2", x=normal(3), y=normal(3)),
    invalid("ranks_differ", "agree in rank", x=normal(2, 6), y=normal(2, 2, 3)),
    invalid("sizes_differ", "every size", x=normal(2, 3, 2), y=normal(2, 2, 3)),
    invalid("x_is_not_broadcast", "or 1 row", x=normal(1, 3), y=normal(4, 3)),
    invalid("mixed_dtypes", "y has dtype", x=normal(2, 3), y=np.ones((2, 3))).only("float16", "float32"),
]

_GRAD_CASES = [
    hard("large_cotangent", x=[[3e-10, 4e-10]], y=[[4e-10, 3e-10]], out_grad=[[1e20]]).only("bfloat16", "float32"),
    hard("small_cotangent", x=[[3e8, 4e8]], y=[[4e8, 3e8]], out_grad=[[1e-27]]).only("bfloat16", "float32"),
    invalid("out_grad_shape", "out_grad must have shape", x=normal(2, 3), y=normal(2, 3), out_grad=normal(2)),
]
# fmt: on


def _fuzz(rng: Any) -> dict[str, Any]:
    rows, row = random_size(rng, 100), random_shape(rng, rng.integers(1, 4), 1200)
    x = normal(rows, *row, mean=one_of(rng, 0, 2), std=one_of(rng, 1, 0.01, 100))
    return {"x": x, "y": normal(one_of(rng, rows, 1), *row, mean=one_of(rng, 0, 2))}


register_op(
    "cos_sim",
    traits=Trait.PURE,
    doc="out = x·y / (‖x‖ ‖y‖) for each row, where a row is all axes but the first.",
    inputs=[
        Input("x", "[N, ...], of rank 2 or more.", aliases=["X"]),
        Input("y", "Like x, or one row, which is broadcast.", aliases=["Y"]),
    ],
    outputs=[Output("out", "[N, 1], within [-1, 1]; 0 for a zero row.", aliases=["Out"])],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=split,
    cases=_CASES,
    fuzz=_fuzz,
    accuracy=Accuracy(_error_scale, bounds={"out": (-1, 1)}),
    gradient=Gradient(
        doc="x_grad = out_grad * (y / (‖x‖ ‖y‖) - out * x / ‖x‖²), and y_grad likewise.",
        of=["out"],
        wrt=["x", "y"],
        reads=["x", "y", "out"],
        cases=_GRAD_CASES,
        accuracy=Accuracy(_grad_error_scale),
    ),
)
