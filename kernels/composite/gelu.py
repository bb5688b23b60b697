import math

from placeops.opdefs.gatekit import SATURATED
from placeops.opdefs.gelu import TANH_CUBIC, TANH_LINEAR
from placeops.registry import Context

from .silu import GATING, sigmoid
from .term import Term, composite


def _distribution(x: Term, approximate: bool) -> Term:
    if approximate:
        return sigmoid(x * (x * x * TANH_CUBIC + TANH_LINEAR))
    return ((x * math.sqrt(0.5)).apply("erf") + 1) * 0.5


@composite(f"{GATING} erf")
def gelu(ctx: Context, x: Term, *, approximate: bool) -> Term:
    return x.at_least(-SATURATED) * _distribution(x, approximate)


@composite(f"{GATING} erf minimum subtract")
def gelu_grad(ctx: Context, x: Term, out_grad: Term, *, approximate: bool) -> Term:
    x = x.at_least(-SATURATED).at_most(SATURATED)
    gate = _distribution(x, approximate)
    if approximate:
        density = gate * (1 - gate) * (x * x * (3 * TANH_CUBIC) + TANH_LINEAR)
    else:
        density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return out_grad * (gate + x * density)
