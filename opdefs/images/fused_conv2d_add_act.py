"""fused_conv2d_add_act: conv2d with its bias, a residual and an activation."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    SAME_OR_WIDENED,
    Accuracy,
    Array,
    Input,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    register_op,
    run_op,
)

from ..casekit import empty, hard, invalid, normal, one_of, ordinary, planted, ragged
from ..common import epilogue
from ..common.windows import in_format
from . import conv2d


def infer_shape(
    input: TensorMeta,
    filter: TensorMeta,
    bias: TensorMeta | None,
    residual_data: TensorMeta | None,
    *,
    activation: str,
    **attrs: Any,
) -> Shape:
    product, axis = conv2d.infer_shape(input, filter, **attrs), attrs["data_format"].index("C")
    return epilogue.infer_shape(product, axis, bias, residual_data=residual_data)


def _split(*inputs: TensorMeta, groups: int, data_format: str, **attrs: Any) -> Split:
    filters = "out" if groups == 1 else None
    out = in_format(("samples", filters, None, None), data_format)
    each = [filters]
    return Split(
        {"input": ["samples"], "filter": each, "bias": each, "residual_data": out, "out": out}
    )


def per_channel(bias: Array | None, data_format: str) -> Array | None:
    """The bias, an array or a Tensor, reshaped to broadcast against the output."""
    return None if bias is None else bias.reshape(in_format((1, bias.size, 1, 1), data_format))


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    attrs = {attr.name: getattr(call, attr.name) for attr in conv2d.ATTRS}
    out = run_op("placeops::conv2d", call.input, call.filter, place="cpu", **attrs)
    scale = conv2d.error_scale(SimpleNamespace(**vars(call) | {"out": out}))["out"]
    bias = per_channel(call.bias, call.data_format)
    return epilogue.error_scale(scale, bias, call.residual_data)


_LAST = {"data_format": "NHWC"}

# fmt: off
_CASES = [
    ordinary("residual_block", input=normal(2, 8, 8, 16), filter=normal(16, 16, 3, 3), bias=normal(16), residual_data=normal(2, 8, 8, 16), paddings=(1, 1), activation="relu", **_LAST),
    ordinary("pointwise_nchw", input=normal(2, 8, 4, 4), filter=normal(4, 8, 1, 1), bias=normal(4), residual_data=normal(2, 4, 4, 4), activation="hardswish"),
    ragged("depthwise", input=normal(1, 7, 9, 19), filter=normal(19, 1, 3, 3), bias=normal(19), groups=19, strides=(2, 2), paddings=(1, 1), activation="relu6", **_LAST),
    ragged("groups_without_bias", input=normal(2, 7, 5, 6), filter=normal(9, 2, 2, 3), groups=3, dilations=(3, 1), activation="silu", **_LAST),
    hard("nan_passes_relu", input=planted(normal(1, 5, 5, 2), (0, 0, 4, 0), np.nan), filter=normal(2, 2, 3, 3), paddings=(1, 1), activation="relu", **_LAST),
    hard("float32_bias_cancels", input=[[[[16]]]], filter=[[[[16]]], [[[8]]]], bias=np.array([-256.1, -128.05], np.float32)).only(*HALF_DTYPES),
    empty("no_samples", input=normal(0, 2, 4, 4), filter=normal(3, 2, 3, 3), bias=normal(3)),
    empty("no_channels", input=normal(2, 0, 4, 4), filter=normal(3, 0, 3, 3), bias=normal(3), activation="gelu"),
    invalid("bias_length", "bias must have shape", input=normal(1, 2, 4, 4), filter=normal(3, 2, 3, 3), bias=normal(2)),
    invalid("residual_shape", "residual_data must have shape", input=normal(1, 2, 4, 4), filter=normal(2, 2, 3, 3), residual_data=normal(1, 2, 4, 4)),
]
# fmt: on


def _fuzz(rng: Any) -> dict[str, Any]:
    return conv2d.fuzz(rng) | {"activation": one_of(rng, *epilogue.ACTIVATIONS)}


register_op(
    "fused_conv2d_add_act",
    traits=Trait.PURE | Trait.PRODUCT,
    doc="out = activation(conv2d(input, filter) + bias + residual_data), rounded once.",
    inputs=[
        *conv2d.INPUTS,
        Input("bias", "[filters].", optional=True, dtype=SAME_OR_WIDENED),
        Input("residual_data", "Like out.", optional=True),
    ],
    attrs=[*conv2d.ATTRS, epilogue.ACTIVATION],
    outputs=[Output("out", "With a channel for each filter.")],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=_split,
    cases=_CASES,
    fuzz=_fuzz,
    accuracy=Accuracy(_error_scale),
)
