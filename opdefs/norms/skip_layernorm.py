"""skip_layernorm: add a residual, and normalize each row of the sum."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    Accuracy,
    Array,
    Gradient,
    Input,
    Output,
    Shape,
    TensorMeta,
    Trait,
    register_op,
    require_shape,
    run_op,
)

from ..casekit import empty, full, hard, invalid, normal, ordinary, planted, ragged, toward_limit
from ..common.rows import ATTRS, fuzz_rows, matrix_shape, per_column, split_rows
from . import group_norm, layer_norm


def infer_shape(
    x: TensorMeta, y: TensorMeta, *affine: TensorMeta | None, **attrs: Any
) -> tuple[Shape, Shape]:
    total = TensorMeta(require_shape("y", y, x.shape, "that of x"), x.dtype)
    layer_norm.infer_shape(total, *affine, **attrs)
    return total.shape, total.shape


def _rule(
    x: Tensor,
    y: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    out_grad: Tensor,
    sum_grad: Tensor,
    **attrs: Any,
) -> Any:
    inputs = x + y, scale, bias
    _, *saved = run_op("placeops::layer_norm", *inputs, **attrs)
    through_norm, *affine = run_op("placeops::layer_norm_grad", *inputs, *saved, out_grad, **attrs)
    return through_norm + sum_grad, through_norm + sum_grad, *affine


def _norm_of_sum(call: SimpleNamespace) -> tuple[SimpleNamespace, Array]:
    """The sum's norm as a call of group_norm, and each row's |mean| in standard deviations.

    Rounding the sum moves each normalized element by that many epsilons.
    """
    rows = (call.x + call.y).reshape(matrix_shape(call.x, call.begin_norm_axis))
    norm = group_norm.exact_call(
        rows, call.scale, call.bias, groups=1, epsilon=call.epsilon, data_layout="NCHW"
    )
    return norm, np.abs(norm.mean) / np.sqrt(norm.variance + call.epsilon)


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    norm, offset = _norm_of_sum(call)
    normalized = np.abs(norm.x - norm.mean) / np.sqrt(norm.variance + call.epsilon)
    moved = offset * (1 + normalized) * (1 if norm.scale is None else np.abs(norm.scale))
    out = group_norm.error_scale(norm)["y"] + moved
    return {"out": out.reshape(call.x.shape), "sum": np.abs(call.x + call.y)}


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    norm, offset = _norm_of_sum(call)
    norm.y_grad = call.out_grad.reshape(norm.x.shape)
    bias_grad = group_norm.grad_error_scale(norm)["bias_grad"]
    norm.y_grad = norm.y_grad * (1 + offset)
    scales = group_norm.grad_error_scale(norm)
    each = scales["x_grad"].reshape(call.x.shape) + np.abs(call.sum_grad)
    scales |= {"x_grad": each, "y_grad": each, "bias_grad": bias_grad}
    return {
        name: scale.reshape(output.shape)
        for name, scale in scales.items()
        if (output := getattr(call, name)) is not None
    }


def _inputs(rows: int, columns: int, **spread: float) -> dict[str, Any]:
    affine = {"scale": normal(columns, mean=1), "bias": normal(columns)}
    return {"x": normal(rows, columns, **spread), "y": normal(rows, columns), **affine}


def _fuzz(rng: Any) -> dict[str, Any]:
    arguments = fuzz_rows(rng, "scale", "bias")
    return arguments | {"y": arguments["x"]}


_HUGE = toward_limit(normal(2, 64, std=0.1), 0.5)

# fmt: off
_CASES = [
    ordinary("rows", **_inputs(8, 64)),
    ragged("tokens_no_affine", x=normal(2, 3, 37), y=normal(2, 3, 37, mean=2), begin_norm_axis=-1, epsilon=0.5),
    ragged("shaped_affine", x=normal(3, 5, 7), y=normal(3, 5, 7), scale=normal(5, 7), bias=normal(35)),
    hard("long_with_offset", **_inputs(2, 4099, mean=1000)),
    hard("offsets_cancel", **_inputs(2, 72, mean=1000) | {"y": full(2, 72, value=-1000)}),
    hard("sum_of_squares_overflows", x=_HUGE, y=_HUGE),
    hard("nan", **_inputs(3, 21) | {"y": planted(normal(3, 21), (1, 20), np.nan)}),
    empty("no_rows", **_inputs(0, 4)),
    empty("no_columns", **_inputs(2, 0)),
    invalid("y_broadcast", "y must have shape", x=normal(2, 4), y=normal(4)),
    invalid("scale_length", "scale must have shape", **_inputs(2, 4) | {"scale": normal(2)}),
]
# fmt: on

register_op(
    "skip_layernorm",
    traits=Trait.PURE,
    doc="sum = x + y, and out = layer_norm(sum). With 16-bit input, the sum is normalized before "
    "it is rounded.",
    inputs=[
        Input("x", "Rank 1 or more."),
        Input("y", "Like x."),
        per_column("scale"),
        per_column("bias"),
    ],
    attrs=ATTRS,
    outputs=[Output("out", "Like x."), Output("sum", "Like x; a pre-norm block's next residual.")],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=split_rows("x", "y", "out", "sum"),
    cases=_CASES,
    fuzz=_fuzz,
    accuracy=Accuracy(_error_scale),
    gradient=Gradient(rule=_rule, accuracy=Accuracy(_grad_error_scale)),
)
