from typing import Any

from placeops.registry import Array, Context

from .conv2d_integer import conv2d_integer
from .quantized_matmul import requantized


def quantized_conv2d(ctx: Context, *inputs: Any, activation: str, **attrs: Any) -> Array:
    sums, axis = conv2d_integer(ctx, *inputs[:4], **attrs), attrs["data_format"].index("C")
    return requantized(sums, axis, *inputs[4:], activation=activation)
