from typing import Any

from placeops.opdefs.common.quantization import requantize
from placeops.opdefs.composed.common import call
from placeops.program import Tensor


def quantized_conv2d(ctx: Any, *inputs: Any, activation: str, **attrs: Any) -> Tensor:
    sums, axis = call("conv2d_integer", *inputs[:4], **attrs), attrs["data_format"].index("C")
    return requantize(sums, axis, *inputs[4:], activation=activation)
