"""Paddle's quantizers. Their scale is the real value of qmax, and their codes are floats.

Paddle's kernels ignore the zero point. The other inputs are statistics for training.
"""

from typing import Any

from placeops.program import Tensor
from placeops.registry import require

from ..lowering import quantization
from ..lowering.table import Call
from .entries import entry


@entry("quantize_linear dequantize_linear", bit_length=None, is_test=[True], round_type=[0])
def _linear(
    x: Tensor,
    scale: Tensor,
    *_: Any,
    call: Call,
    quant_axis: int = 0,
    qmin: int = -128,
    qmax: int = 127,
    only_observer: bool = False,
) -> Tensor:
    if only_observer:
        return x
    require(quant_axis >= 0 or scale.size == 1, f"quant_axis is {quant_axis}, for several scales.")
    if call.node.kind == "dequantize_linear":
        return quantization.dequantize(quantization.as_int8(x), scale / qmax, None, quant_axis)
    dtype = "int8" if qmin >= -128 and qmax <= 127 else "int16"
    bounds = (None, None) if (qmin, qmax) == (-128, 127) else (qmin, qmax)
    codes = quantization.quantize(x, scale / qmax, None, dtype, quant_axis, bounds=bounds)
    return codes.astype(x.dtype)
