from typing import Any

from placeops.registry import StagedCall, TensorMeta

from ..runtime.memory import with_output
from .gemm.matrices import stage_product
from .gemm.widening import in_float32


@in_float32
def matmul(out: TensorMeta, x: TensorMeta, y: TensorMeta, **attrs: Any) -> StagedCall:
    product = stage_product(x.shape, y.shape, out.shape, **attrs)
    return with_output(out, lambda x, y, out: product(x, y, None, None, out), is_recordable=True)
