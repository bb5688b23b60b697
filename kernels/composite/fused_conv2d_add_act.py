from typing import Any

from placeops.opdefs.common.epilogue import finish
from placeops.opdefs.images.fused_conv2d_add_act import per_channel
from placeops.program import Tensor


def fused_conv2d_add_act(
    ctx: Any,
    input: Tensor,
    filter: Tensor,
    bias: Tensor | None,
    residual_data: Tensor | None,
    *,
    activation: str,
    **attrs: Any,
) -> Any:
    product = ctx.run_op("placeops::conv2d", input, filter, **attrs)
    return finish(product, per_channel(bias, attrs["data_format"]), residual_data, activation)
