"""fused_gemm_epilogue: a linear layer with a residual and an activation."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    SAME_OR_WIDENED,
    Accuracy,
    Array,
    BoolAttr,
    Input,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    register_op,
    require,
)

from ..casekit import empty, hard, invalid, normal, ordinary, planted, product_error_scale, ragged
from ..common import epilogue
from ..primitives import matmul


def infer_shape(
    x: TensorMeta,
    y: TensorMeta,
    bias: TensorMeta | None,
    residual: TensorMeta | None,
    *,
    trans_y: bool,
    activation: str,
) -> Shape:
    require(y.ndim == 2, f"y must have rank 2, got shape {y.shape}.")
    product = matmul.infer_shape(x, y, transpose_x=False, transpose_y=trans_y)
    return epilogue.infer_shape(product, -1, bias, residual=residual)


def _split(x: TensorMeta, *others: Any, trans_y: bool, activation: str) -> Split:
    rows = range(x.ndim - 1)
    out, y = [*rows, "n"], ["n"] if trans_y else [None, "n"]
    return Split({"x": rows, "y": y, "bias": ["n"], "residual": out, "out": out})


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    scale = product_error_scale(call.x, call.y.T if call.trans_y else call.y)
    return epilogue.error_scale(scale, call.bias, call.residual)


# fmt: off
_CASES = [
    ordinary("linear", x=normal(16, 32), y=normal(32, 16), bias=normal(16), residual=normal(16, 16)),
    ragged("tokens", x=normal(2, 7, 19), y=normal(37, 19), bias=normal(37), trans_y=True, activation="gelu"),
    ragged("one_row", x=normal(1, 131), y=normal(19, 131), bias=normal(19), residual=normal(1, 19), trans_y=True, activation="silu"),
    ragged("residual_alone", x=normal(1, 5), y=normal(5, 67), residual=normal(1, 67), activation="gelu_tanh"),
    *(hard(f"{name}_saturates", x=planted(normal(3, 2), (1, 0), np.nan), y=normal(2, 5), bias=[-1e4, -3, 0, 6, 1e4], activation=name) for name in ("relu6", "hardswish", "silu")),
    hard("float32_bias_cancels", x=[[16, 1]], y=[[16, 8], [0, 1]], bias=np.array([-256.1, -129.05], np.float32)).only(*HALF_DTYPES),
    empty("no_rows", x=normal(0, 3), y=normal(3, 2), bias=normal(2)),
    empty("no_terms", x=normal(2, 0), y=normal(0, 3), bias=normal(3), activation="relu"),
    invalid("batched_y", "y must have rank 2", x=normal(2, 3), y=normal(2, 3, 4)),
    invalid("bias_length", "bias must have shape", x=normal(2, 3), y=normal(3, 4), bias=normal(3)),
]
# fmt: on

register_op(
    "fused_gemm_epilogue",
    traits=Trait.PURE | Trait.PRODUCT,
    doc="out = activation(x y + bias + residual), rounded once.",
    inputs=[
        Input("x", "[..., rows, K]."),
        Input("y", "[K, N]."),
        Input("bias", "[N].", optional=True, dtype=SAME_OR_WIDENED),
        Input("residual", "Like out.", optional=True),
    ],
    attrs=[BoolAttr("trans_y", "y is [N, K].", default=False), epilogue.ACTIVATION],
    outputs=[Output("out", "[..., rows, N].")],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=_split,
    cases=_CASES,
    accuracy=Accuracy(_error_scale),
)
