from collections.abc import Callable

from placeops.registry import Array, Context, Staged, TensorMeta

from .elementwise import Activation, elementwise
from .functions import silu_of, silu_slope

_SILU = Activation(silu_of, silu_slope)


@Staged
def silu(ctx: Context, x: TensorMeta) -> Callable[..., Array]:
    return elementwise(_SILU.forward, x)


@Staged
def silu_grad(ctx: Context, x: TensorMeta, out_grad: TensorMeta) -> Callable[..., Array]:
    return elementwise(_SILU.backward, x, out_grad)
