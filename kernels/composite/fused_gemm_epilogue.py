from typing import Any

from placeops.opdefs.common.epilogue import finish
from placeops.program import Tensor


def fused_gemm_epilogue(
    ctx: Any, x: Tensor, y: Tensor, *terms: Any, trans_y: bool, activation: str
) -> Any:
    bias, residual = terms
    return finish(x.matmul(y, transpose_y=trans_y), bias, residual, activation)
