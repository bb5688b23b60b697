from collections.abc import Callable
from typing import Any

from placeops.registry import TensorMeta

from .gemm.matrices import stage_product
from .gemm.widening import in_float32


@in_float32
def matmul(out: TensorMeta, x: TensorMeta, y: TensorMeta, **attrs: Any) -> Callable[..., None]:
    product = stage_product(x.shape, y.shape, out.shape, **attrs)
    return lambda x, y, out: product(x, y, None, None, out)
