"""What the fused products share: activation(product + bias + residual)."""

from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import Array, ChoiceAttr, Shape, TensorMeta, require_shape

from ..composed.common import call

ACTIVATIONS = ("identity", "relu", "relu6", "hardswish", "silu", "gelu", "gelu_tanh")
ACTIVATION = ChoiceAttr(
    "activation",
    "gelu_tanh is gelu with approximate=True.",
    choices=ACTIVATIONS,
    default="identity",
)


def infer_shape(product: Shape, axis: int, bias: TensorMeta | None, **residual: Any) -> Shape:
    if bias is not None:
        require_shape("bias", bias, (product[axis],), "one for each output channel")
    for name, meta in residual.items():
        if meta is not None:
            product = require_shape(name, meta, product, "that of the output")
    return product


def finish(product: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str) -> Any:
    for term in (bias, residual):
        product = product if term is None else product + term
    if activation == "gelu_tanh":
        return call("gelu", product, approximate=True)
    return product if activation == "identity" else call(activation, product)


def error_scale(product_scale: Array, *terms: Array | None) -> dict[str, Array]:
    """The error scale after the activation. The steepest is hardswish, with a slope of 3/2."""
    return {"out": 1.5 * sum((np.abs(x) for x in terms if x is not None), product_scale)}
