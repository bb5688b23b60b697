from typing import Any

from placeops.opdefs.common.quantization import requantize
from placeops.opdefs.composed.common import call
from placeops.program import Tensor


def quantized_matmul(ctx: Any, *inputs: Any, activation: str) -> Tensor:
    return requantize(call("matmul_integer", *inputs[:4]), -1, *inputs[4:], activation=activation)
