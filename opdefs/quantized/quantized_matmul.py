"""quantized_matmul: matmul_integer, with its sums requantized."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import Accuracy, TensorMeta, Trait, register_op

from ..casekit import empty, hard, invalid, ordinary, ragged
from ..common import quantization
from ..common.quantization import CHANNEL_SCALES, codes, fixed_codes, from_middle
from . import matmul_integer


def infer_shape(*inputs: Any, activation: str) -> TensorMeta:
    return quantization.infer_requantized(matmul_integer.infer_shape(*inputs[:4]), -1, *inputs[4:])


def _interval(call: SimpleNamespace, error: float) -> Any:
    operands = call.x, call.y, call.x_zero_point, call.y_zero_point
    sums = quantization.on_cpu("matmul_integer", *operands)
    return quantization.requantized_interval(call, error, sums, -1)


_PLAIN = {"scale": 0.5, "out_scale": 300, "out_zero_point": -3}
_EVERY_SUM = {"x": from_middle(np.arange(-128, 128)[:, None]), "x_zero_point": from_middle(0)}
# fmt: off
_CASES = [
    ordinary("linear", x=codes(5, 32), y=codes(32, 7), x_zero_point=from_middle(-9), scale=CHANNEL_SCALES, out_scale=1.1e5, out_zero_point=-3, bias=[9e3, -7e3, 5, 0, 4e4, 812, -2e4]),
    ragged("unsigned_relu", x=codes(2, 3, 19), y=fixed_codes("uint8", 19, 2), x_zero_point=from_middle(5), y_zero_point=fixed_codes("uint8", 2), scale=0.003, out_scale=1.7, out_zero_point=np.array(101, np.uint8), bias=np.array([20.3, -7.1], np.float32), activation="relu"),
    hard("ties_go_to_even", **_EVERY_SUM, y=[[1]], scale=0.25, out_scale=0.5, out_zero_point=3),
    hard("next_to_ties", **_EVERY_SUM, y=[[1, 1, 1]], scale=[0.35, 0.349996, 0.350004], out_scale=0.7, out_zero_point=3),
    hard("extremes", **matmul_integer.EXTREMES, scale=1, out_scale=3.1e5, out_zero_point=0),
    empty("no_terms", x=codes(2, 0), y=codes(0, 2), bias=[-5000, 7000], **_PLAIN),
    empty("no_rows", x=codes(0, 3), y=codes(3, 2), **_PLAIN),
    invalid("bias_length", "bias must have shape", x=codes(2, 3), y=codes(3, 4), bias=[1, 2], **_PLAIN),
]
# fmt: on

register_op(
    "quantized_matmul",
    traits=Trait.PURE,
    doc="out = quantize_linear(activation(sums * scale + bias), out_scale, out_zero_point), where "
    "the sums are those of matmul_integer.",
    inputs=[*matmul_integer.OPERANDS, *matmul_integer.ZERO_POINTS, *quantization.REQUANTIZATION],
    attrs=[quantization.ACTIVATION],
    outputs=[quantization.REQUANTIZED],
    dtypes=quantization.BYTES,
    infer_shape=infer_shape,
    cases=_CASES,
    accuracy=Accuracy(interval={"out": _interval}),
)
