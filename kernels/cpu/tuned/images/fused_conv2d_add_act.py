from typing import Any

from placeops.registry import StagedCall, TensorMeta

from ..linalg.gemm.widening import in_float32
from ..runtime.memory import with_output
from .conv2d.forward import stage_convolution


@in_float32
def fused_conv2d_add_act(
    out: TensorMeta, input: TensorMeta, filter: TensorMeta, *_: TensorMeta | None, **attrs: Any
) -> StagedCall:
    convolve, is_recordable = stage_convolution(out, input, filter, **attrs)
    return with_output(out, convolve, is_recordable=is_recordable)
