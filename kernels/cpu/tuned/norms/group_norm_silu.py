from collections.abc import Callable
from typing import Any

from placeops.kernels.common import all_zeros
from placeops.registry import Array, Context, Staged, TensorMeta

from ..runtime.memory import with_output
from .group_norm import bind_forward


@Staged
def group_norm_silu(
    ctx: Context, x: TensorMeta, *affine: TensorMeta | None, **attrs: Any
) -> Callable[..., Array]:
    if x.size == 0:
        return all_zeros(ctx)
    return with_output(ctx.outputs, bind_forward(x, *affine, **attrs, silu=True))
