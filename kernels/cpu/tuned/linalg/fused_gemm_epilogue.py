from placeops.registry import StagedCall, TensorMeta

from ..runtime.memory import with_output
from .gemm.matrices import stage_product
from .gemm.widening import in_float32


@in_float32
def fused_gemm_epilogue(
    out: TensorMeta,
    x: TensorMeta,
    y: TensorMeta,
    *_: TensorMeta | None,
    trans_y: bool,
    activation: str,
) -> StagedCall:
    product = stage_product(x.shape, y.shape, out.shape, transpose_y=trans_y, activation=activation)
    return with_output(out, product, is_recordable=True)
