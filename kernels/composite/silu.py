from placeops.opdefs.gatekit import SATURATED
from placeops.registry import Context

from .term import Term, composite

GATING = "add divide exp maximum multiply"


def sigmoid(x: Term) -> Term:
    return 1 / ((x * -1).exp() + 1)


@composite(GATING)
def silu(ctx: Context, x: Term) -> Term:
    return x.at_least(-SATURATED) * sigmoid(x)


@composite(f"{GATING} minimum subtract")
def silu_grad(ctx: Context, x: Term, out_grad: Term) -> Term:
    x = x.at_least(-SATURATED).at_most(SATURATED)
    gate = sigmoid(x)
    return out_grad * (gate * (x * (1 - gate) + 1))
