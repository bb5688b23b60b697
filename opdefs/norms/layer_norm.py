"""layer_norm: normalize each row. It is group_norm of [rows, columns] with one group."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    WIDENED,
    Accuracy,
    Array,
    Gradient,
    Input,
    Output,
    Shape,
    TensorMeta,
    Trait,
    register_op,
)

from ..casekit import empty, full, hard, invalid, normal, ordinary, planted, ragged, toward_limit
from ..common.rows import (
    ATTRS,
    fuzz_rows,
    matrix_shape,
    per_column,
    require_epsilon,
    require_per_column,
    split_rows,
)
from . import group_norm


def infer_shape(
    x: TensorMeta,
    scale: TensorMeta | None,
    bias: TensorMeta | None,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> tuple[Shape, Shape, Shape]:
    require_epsilon(x, epsilon)
    require_per_column(x, begin_norm_axis, scale=scale, bias=bias)
    return x.shape, x.shape[:begin_norm_axis], x.shape[:begin_norm_axis]


def _as_one_group(error_scale: Callable[..., dict[str, Array]]) -> Callable[..., dict[str, Array]]:
    def scales(call: SimpleNamespace) -> dict[str, Array]:
        grouped = SimpleNamespace(**vars(call), groups=1, data_layout="NCHW")
        grouped.x = call.x.reshape(matrix_shape(call.x, call.begin_norm_axis))
        grouped.mean, grouped.variance = call.mean.reshape(-1, 1), call.variance.reshape(-1, 1)
        if hasattr(call, "y_grad"):
            grouped.y_grad = call.y_grad.reshape(grouped.x.shape)
        return {
            name: scale.reshape(output.shape)
            for name, scale in error_scale(grouped).items()
            if (output := getattr(call, name)) is not None
        }

    return scales


def _affine(*row: int) -> dict[str, Any]:
    return {"scale": normal(*row, mean=1), "bias": normal(*row)}


_WIDE = ("float32", "float64")

# fmt: off
_CASES = [
    ordinary("rows", x=normal(8, 64), **_affine(64)),
    ordinary("tokens", x=normal(2, 4, 32), **_affine(32), begin_norm_axis=-1),
    ordinary("flat_affine", x=normal(4, 2, 16, mean=3, std=2), **_affine(32)),
    ordinary("large_epsilon", x=normal(4, 16, std=0.5), **_affine(16), epsilon=0.5),
    ordinary("float32_scale", x=normal(4, 8), scale=np.linspace(-2, 2, 8, dtype=np.float32), bias=normal(8)).only(*HALF_DTYPES),
    ragged("shaped_affine", x=normal(3, 2, 5, 7), scale=normal(5, 7), bias=normal(35), begin_norm_axis=2),
    ragged("whole_tensor", x=normal(3, 7), **_affine(3, 7), begin_norm_axis=0),
    ragged("many_short_rows", x=normal(531, 5), **_affine(5)),
    ragged("long", x=normal(2, 4099), **_affine(4099)),
    hard("one_column", x=normal(3, 1), **_affine(1)),
    hard("offset", x=normal(4, 768, mean=1000), **_affine(768)),
    hard("narrow_offset", x=normal(4, 768, mean=1000, std=0.01), **_affine(768)).only(*_WIDE),
    hard("constant", x=full(2, 1089, value=1234.567), **_affine(1089)),
    hard("zeros_tiny_epsilon", x=full(2, 25, value=0), **_affine(25), epsilon=1e-12),
    hard("small_variance", x=normal(4, 72, std=3e-3), **_affine(72)),
    hard("zero_epsilon", x=normal(4, 72, std=1e-3), **_affine(72), epsilon=0),
    hard("outlier_first", x=planted(normal(2, 4608), (0, 0), 3e4), **_affine(4608)),
    hard("square_overflows_float16", x=normal(2, 512, std=300), **_affine(512)),
    hard("sum_of_squares_overflows", x=toward_limit(normal(2, 512, std=0.2), 0.5), **_affine(512)),
    hard("sum_overflows", x=toward_limit(full(2, 18, value=0.5), 1), **_affine(18)),
    hard("zero_scale", x=normal(3, 4), scale=[0, 1, 1, 1], bias=normal(4)),
    hard("not_finite", x=planted(planted(normal(4, 21), (1, 20), np.nan), (2, 0), np.inf), **_affine(21)),
    empty("no_rows", x=normal(0, 4), **_affine(4)),
    empty("no_columns", x=normal(2, 3, 0), **_affine(0), epsilon=0),
    invalid("vector", "names axis 1", x=normal(4)),
    invalid("epsilon_negative", "epsilon must be", x=normal(2, 4), epsilon=-1),
    invalid("epsilon_beyond_float32", "epsilon must be", x=normal(2, 4), epsilon=1e39),
    invalid("epsilon_far_below_float32", "at least 1e-60", x=normal(2, 4), epsilon=1e-80).only("float16", "float32"),
    invalid("scale_for_last_axis", "scale must have shape", x=normal(2, 3, 4), scale=normal(4)),
    invalid("bias_transposed", "bias must have shape", x=normal(2, 3, 4), bias=normal(4, 3)),
]

_GRAD_CASES = [
    hard("cotangent_with_offset", x=normal(300, 48), **_affine(48), y_grad=normal(300, 48, mean=5)),
    hard("nan_cotangent", x=normal(3, 9), **_affine(9), y_grad=planted(normal(3, 9), (0, 8), np.nan)),
    invalid("mean_shape", "mean must have shape", x=normal(2, 4), mean=normal(2, 1)),
]
# fmt: on

register_op(
    "layer_norm",
    traits=Trait.PURE,
    doc="y = (x - mean) / sqrt(variance + epsilon) * scale + bias, over each row.",
    inputs=[Input("x", "Rank 1 or more.", aliases=["X"]), per_column("scale"), per_column("bias")],
    attrs=ATTRS,
    outputs=[
        Output("y", "Like x.", aliases=["Y"]),
        Output("mean", "x.shape[:begin_norm_axis].", dtype=WIDENED, aliases=["Mean"]),
        Output(
            "variance", "Like mean; biased, without epsilon.", dtype=WIDENED, aliases=["Variance"]
        ),
    ],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=split_rows("x", "y", "mean", "variance"),
    cases=_CASES,
    fuzz=lambda rng: fuzz_rows(rng, "scale", "bias"),
    accuracy=Accuracy(_as_one_group(group_norm.error_scale), bounds={"variance": (0, math.inf)}),
    gradient=Gradient(
        doc="That of group_norm, with each row as a group.",
        of=["y"],
        wrt=["x", "scale", "bias"],
        reads=["x", "scale", "bias", "mean", "variance"],
        cases=_GRAD_CASES,
        accuracy=Accuracy(_as_one_group(group_norm.grad_error_scale)),
    ),
)
