import math

import numpy as np

from placeops.opdefs.activations.gelu import TANH_CUBIC, TANH_LINEAR
from placeops.opdefs.common.activation import SATURATED
from placeops.registry import Array, Context

from .common import formula
from .silu import sigmoid

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _distribution(x: Array, approximate: bool) -> tuple[Array, Array]:
    """Φ(x) and its derivative."""
    if not approximate:
        return _erfc(-x / math.sqrt(2)) / 2, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    w = x * (TANH_LINEAR + TANH_CUBIC * x * x)
    return sigmoid(w), sigmoid(w) * sigmoid(-w) * (TANH_LINEAR + 3 * TANH_CUBIC * x * x)


@formula
def gelu(ctx: Context, x: Array, *, approximate: bool) -> Array:
    return np.maximum(x, -SATURATED) * _distribution(x, approximate)[0]


@formula
def gelu_grad(ctx: Context, x: Array, out_grad: Array, *, approximate: bool) -> Array:
    x = np.clip(x, -SATURATED, SATURATED)
    gate, density = _distribution(x, approximate)
    return out_grad * (gate + x * density)
