"""cross_entropy_with_softmax: each row's loss, from logits and the index of its class."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    Accuracy,
    Array,
    AxisAttr,
    FloatAttr,
    Gradient,
    Input,
    IntAttr,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    fixed_dtype,
    register_op,
    require,
    shapes_agree,
)

from ..casekit import WIDE_RANGE, empty, hard, invalid, normal, ordinary, ragged
from ..composed.common import call
from ..primitives.common import arange
from .log_softmax import log_error_scale


def per_row(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def infer_shape(logits: TensorMeta, label: TensorMeta, *, axis: int, **_: Any) -> Any:
    shape = logits.shape
    require(shape[axis], f"input {shape} has no classes along axis {axis}.")
    forms = per_row(shape, axis), shape[:axis] + shape[axis + 1 :]
    require(
        any(shapes_agree(label.shape, form) for form in forms),
        f"label must have shape {forms[0]} or {forms[1]} for input {shape}, got {label.shape}.",
    )
    return shape, label.shape


def split(logits: TensorMeta, label: TensorMeta, *, axis: int, **_: Any) -> Split:
    axes = [None if k == axis else k for k in range(logits.ndim)]
    rows = [k for k in axes if k is not None or label.ndim == logits.ndim]
    return Split({"input": axes, "softmax": axes, "label": rows, "loss": rows})


def masks(logits: Tensor, label: Tensor, ignore_index: int, axis: int) -> tuple[Tensor, Tensor]:
    """Masks of the ignored rows and of each row's class.

    The lookup refuses a label out of range.
    """
    label = label.reshape(per_row(logits.shape, axis))
    ignored = label == ignore_index
    classes = arange(label, 0, logits.shape[axis], dtype=label.dtype)
    checked = classes.take(label.constant(0).where(ignored, label), 0)
    return ignored, checked == classes.reshape(-1, *[1] * (logits.ndim - axis - 1))


def _rule(
    input: Tensor,
    label: Tensor,
    loss_grad: Tensor,
    ignore_index: int,
    axis: int,
    label_smoothing: float,
) -> Tensor:
    ignored, is_label = masks(input, label, ignore_index, axis)
    zero = input.constant(0)
    target = input.constant(1 - label_smoothing).where(is_label, 0)
    if label_smoothing:
        target = target + input.constant(label_smoothing) / input.shape[axis]
    shares = call("softmax", zero.where(ignored, input), axis=axis)
    return zero.where(ignored, (shares - target) * loss_grad.reshape(ignored.shape))


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    terms = log_error_scale(np.log(call.softmax), call.axis)
    growth = terms.min(call.axis).reshape(call.loss.shape)
    # Only with smoothing is the loss a sum over the classes.
    loss = np.abs(call.loss) * (1 + call.label_smoothing * growth) + growth
    return {"softmax": call.softmax * terms, "loss": loss}


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    rows = per_row(call.input.shape, call.axis)
    classes = np.arange(call.input.shape[call.axis]).reshape(-1, *[1] * (len(rows) - call.axis - 1))
    target = (call.label.reshape(rows) == classes) + call.label_smoothing / len(classes)
    shares = _error_scale(call)["softmax"]
    return {"input_grad": np.abs(call.loss_grad).reshape(rows) * (shares + target)}


# fmt: off
_CASES = [
    ordinary("rows", input=normal(4, 32), label=[[31], [0], [7], [7]]),
    ragged("smoothed_and_ignored", input=normal(3, 19, std=3), label=[4, -100, 18], label_smoothing=0.1),
    ragged("a_class_is_ignored", input=normal(2, 5, 3), label=np.array([[0, 2, 4], [2, 1, 3]], np.int32), axis=1, ignore_index=2),
    hard("large_and_equal", input=[1e8, 1e8], label=1).only(*WIDE_RANGE),
    hard("wide_spread", input=normal(2, 21, mean=1000, std=60), label=[3, 20], label_smoothing=0.2),
    hard("masked_class", input=[[1, -math.inf, 2], [1, -math.inf, 2]], label=[0, 1]),
    hard("nan_in_an_ignored_row", input=[[1, math.nan], [1, 2]], label=[-100, 0], label_smoothing=0.1),
    empty("no_rows", input=normal(0, 3), label=[]),
    invalid("label_too_large", "out of range", input=normal(2, 3), label=[0, 3]),
    invalid("label_negative", "out of range", input=normal(2, 3), label=[-1, 0]),
    invalid("label_shape", "label must have shape", input=normal(2, 3), label=[0, 1, 2]),
    invalid("no_classes", "no classes", input=normal(2, 0), label=[0, 0]),
]
# fmt: on

register_op(
    "cross_entropy_with_softmax",
    traits=Trait.PURE,
    doc="loss = -sum(target * log_softmax(input)), where the target puts 1 - label_smoothing on "
    "the label and spreads the rest evenly. A label out of range is an error, so a device may wait.",
    inputs=[
        Input("input", "Logits."),
        Input(
            "label",
            "Classes from 0, in input's shape with size 1 along the axis, or without that axis.",
            dtype=fixed_dtype("int64", "int32"),
            domain=lambda call: range(call.input.shape[call.axis]),
        ),
    ],
    attrs=[
        IntAttr(
            "ignore_index",
            "A row with this label has a loss and a gradient of 0.",
            default=-100,
            minimum=-(2**31),
            maximum=2**31 - 1,
        ),
        AxisAttr("axis", "That of the classes.", of="input", default=-1),
        FloatAttr(
            "label_smoothing",
            "The share of the target that is spread over all classes.",
            default=0,
            minimum=0,
            maximum=1,
        ),
    ],
    outputs=[Output("softmax", "Like input."), Output("loss", "In label's shape.")],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=split,
    cases=_CASES,
    accuracy=Accuracy(_error_scale),
    gradient=Gradient(rule=_rule, accuracy=Accuracy(_grad_error_scale)),
)
