"""conv2d and its gradient. `forward` chooses between `direct`, `depthwise` and `winograd`."""

from collections.abc import Callable
from typing import Any

from placeops.registry import TensorMeta

from ..gemm.widening import in_float32
from .forward import stage_convolution


@in_float32
def conv2d(out: TensorMeta, *inputs: TensorMeta, **attrs: Any) -> Callable[..., None]:
    convolve = stage_convolution(out, *inputs, **attrs)
    return lambda input, filter, out: convolve(input, filter, None, None, out)
