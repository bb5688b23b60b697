from typing import Any

from placeops.program import Tensor


def group_norm_silu(ctx: Any, *inputs: Tensor | None, **attrs: Any) -> Any:
    return ctx.run_op("placeops::silu", ctx.run_op("placeops::group_norm", *inputs, **attrs).y)
