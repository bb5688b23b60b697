from placeops.registry import Context, Staged, StagedCall, TensorMeta

from .elementwise import Activation, elementwise
from .functions import gelu_of, gelu_slope, gelu_tanh_of, gelu_tanh_slope

_EXACT, _APPROXIMATE = Activation(gelu_of, gelu_slope), Activation(gelu_tanh_of, gelu_tanh_slope)


@Staged
def gelu(ctx: Context, x: TensorMeta, *, approximate: bool) -> StagedCall:
    return elementwise((_APPROXIMATE if approximate else _EXACT).forward, x)


@Staged
def gelu_grad(
    ctx: Context, x: TensorMeta, out_grad: TensorMeta, *, approximate: bool
) -> StagedCall:
    return elementwise((_APPROXIMATE if approximate else _EXACT).backward, x, out_grad)
