"""log_softmax: the logarithm of softmax, without forming it."""

import math
from types import SimpleNamespace

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    Accuracy,
    Array,
    AxisAttr,
    Gradient,
    Input,
    Output,
    Trait,
    register_op,
)

from ..casekit import (
    WIDE_RANGE,
    empty,
    hard,
    invalid,
    normal,
    ordinary,
    ragged,
    sum_error_scale,
    sum_growth,
)
from ..composed.common import call
from .softmax import split


def log_error_scale(logs: Array, axis: int) -> Array:
    """log_softmax's error scale. The log turns the sum's relative error into an absolute one."""
    growth = sum_growth(np.exp(logs - logs.max(axis, keepdims=True, initial=-np.inf)), axis)
    return np.where(np.isfinite(logs), np.abs(logs), 0) + 1 + growth


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    shares = np.exp(call.out) * log_error_scale(call.out, call.axis)
    total = sum_error_scale(call.out_grad, call.axis, keepdims=True)
    return {"x_grad": np.abs(call.out_grad) + shares * total}


def _rule(x: Tensor, out_grad: Tensor, axis: int) -> Tensor:
    """The gradient, computed from x because exp of a 16-bit `out` would be too coarse."""
    return out_grad - call("softmax", x, axis=axis) * out_grad.sum(axis, keepdims=True)


register_op(
    "log_softmax",
    traits=Trait.PURE | Trait.ALONG_AXES,
    doc="out = x - log(sum(exp(x))) along an axis.",
    inputs=[Input("x", "Rank 1 or more; -inf masks an element out.")],
    attrs=[AxisAttr("axis", "The axis of the sum.", of="x", default=-1)],
    outputs=[Output("out", "Like x, and at most 0.")],
    dtypes=FLOAT_DTYPES,
    infer_shape=lambda x, axis: x.shape,
    split=split,
    cases=[
        ordinary("rows", x=normal(8, 64)),
        ragged("middle_axis", x=normal(2, 37, 3, std=3), axis=1),
        hard("large_and_equal", x=[1e8, 1e8]).only(*WIDE_RANGE),
        hard("exponentials_vanish", x=normal(4, 21, mean=-1000, std=60)),
        hard("not_finite", x=[[-math.inf, 0, 1], [-math.inf] * 3, [1, 2, math.nan]]),
        empty("no_choices", x=normal(2, 0)),
        invalid("axis", "names axis 2", x=normal(2, 3), axis=2),
    ],
    accuracy=Accuracy(
        lambda call: {"out": log_error_scale(call.out, call.axis)},
        bounds={"out": (-math.inf, 0)},
    ),
    gradient=Gradient(rule=_rule, accuracy=Accuracy(_grad_error_scale)),
)
