from placeops.registry import Context, Staged, StagedCall, TensorMeta

from .elementwise import Activation, elementwise
from .functions import silu_of, silu_slope

_SILU = Activation(silu_of, silu_slope)


@Staged
def silu(ctx: Context, x: TensorMeta) -> StagedCall:
    return elementwise(_SILU.forward, x)


@Staged
def silu_grad(ctx: Context, x: TensorMeta, out_grad: TensorMeta) -> StagedCall:
    return elementwise(_SILU.backward, x, out_grad)
