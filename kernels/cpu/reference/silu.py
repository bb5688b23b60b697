import numpy as np

from placeops.opdefs.common.activation import SATURATED
from placeops.registry import Array, Context

from .common import formula


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@formula
def silu(ctx: Context, x: Array) -> Array:
    return np.maximum(x, -SATURATED) * sigmoid(x)


@formula
def silu_grad(ctx: Context, x: Array, out_grad: Array) -> Array:
    x = np.clip(x, -SATURATED, SATURATED)
    return out_grad * sigmoid(x) * (1 + x * sigmoid(-x))
