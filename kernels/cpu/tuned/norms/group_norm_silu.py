from typing import Any

from placeops.kernels.common import all_zeros
from placeops.registry import Context, Staged, StagedCall, TensorMeta

from ..runtime.memory import with_output
from .group_norm import bind_forward


@Staged
def group_norm_silu(
    ctx: Context, x: TensorMeta, *affine: TensorMeta | None, **attrs: Any
) -> StagedCall:
    if x.size == 0:
        return all_zeros(ctx)
    launch, is_recordable = bind_forward(x, *affine, **attrs, silu=True)
    return with_output(ctx.outputs, launch, is_recordable=is_recordable)
