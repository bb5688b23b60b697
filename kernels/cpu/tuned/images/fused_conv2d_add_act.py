from collections.abc import Callable
from typing import Any

from placeops.registry import TensorMeta

from ..linalg.gemm.widening import in_float32
from .conv2d.forward import stage_convolution


@in_float32
def fused_conv2d_add_act(
    out: TensorMeta, input: TensorMeta, filter: TensorMeta, *_: TensorMeta | None, **attrs: Any
) -> Callable[..., None]:
    return stage_convolution(out, input, filter, **attrs)
