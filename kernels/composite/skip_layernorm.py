from typing import Any

from placeops.program import Tensor


def skip_layernorm(ctx: Any, x: Tensor, y: Tensor, *affine: Tensor | None, **attrs: Any) -> Any:
    total = x + y
    return ctx.run_op("placeops::layer_norm", total, *affine, **attrs).y, total
