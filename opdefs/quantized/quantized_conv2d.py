"""quantized_conv2d: conv2d_integer, with its sums requantized."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import Accuracy, TensorMeta, Trait, register_op

from ..casekit import empty, hard, invalid, ordinary, ragged
from ..common import quantization
from ..common.quantization import CHANNEL_SCALES, codes, from_middle
from ..images import conv2d
from . import conv2d_integer


def infer_shape(*inputs: Any, activation: str, **attrs: Any) -> TensorMeta:
    shape = conv2d_integer.infer_shape(*inputs[:4], **attrs)
    return quantization.infer_requantized(shape, attrs["data_format"].index("C"), *inputs[4:])


def _interval(call: SimpleNamespace, error: float) -> Any:
    operands = call.input, call.filter, call.input_zero_point, call.filter_zero_point
    attrs = {each.name: getattr(call, each.name) for each in conv2d.ATTRS}
    sums = quantization.on_cpu("conv2d_integer", *operands, **attrs)
    return quantization.requantized_interval(call, error, sums, call.data_format.index("C"))


_PLAIN = {"scale": 0.5, "out_scale": 300, "out_zero_point": -3}
_EVERY_SUM = {
    "input": from_middle(np.arange(-128, 128).reshape(1, 1, 16, 16)),
    "input_zero_point": from_middle(0),
}
# fmt: off
_CASES = [
    ordinary("padded", **conv2d_integer.PADDED | {"filter_zero_point": None}, scale=CHANNEL_SCALES, out_scale=1.1e5, out_zero_point=-3, bias=[9e3, -7e3, 5, 0, 4e4, 812, -2e4]),
    ragged("unsigned_groups_nhwc_relu", **conv2d_integer.GROUPED, scale=CHANNEL_SCALES[:6], out_scale=1.1e4, out_zero_point=np.array(101, np.uint8), activation="relu"),
    hard("ties_go_to_even", **_EVERY_SUM, filter=[[[[1]]]], scale=0.25, out_scale=0.5, out_zero_point=3),
    hard("next_to_ties", **_EVERY_SUM, filter=[[[[1]]]] * 3, scale=[0.35, 0.349996, 0.350004], out_scale=0.7, out_zero_point=3),
    hard("extremes", **conv2d_integer.EXTREMES, scale=1, out_scale=3.1e5, out_zero_point=0),
    empty("no_samples", input=codes(0, 2, 4, 4), filter=codes(3, 2, 3, 3), **_PLAIN),
    invalid("scale_length", "one for each index of axis 1", input=codes(1, 2, 4, 4), filter=codes(3, 2, 3, 3), **_PLAIN | {"scale": [1, 2]}),
]
# fmt: on

register_op(
    "quantized_conv2d",
    traits=Trait.PURE,
    doc="out = quantize_linear(activation(sums * scale + bias), out_scale, out_zero_point), where "
    "the sums are those of conv2d_integer.",
    inputs=[*conv2d_integer.OPERANDS, *conv2d_integer.ZERO_POINTS, *quantization.REQUANTIZATION],
    attrs=[*conv2d.ATTRS, quantization.ACTIVATION],
    outputs=[quantization.REQUANTIZED],
    dtypes=quantization.BYTES,
    infer_shape=infer_shape,
    cases=_CASES,
    accuracy=Accuracy(interval={"out": _interval}),
)
