import numpy as np

from placeops.registry import Array, Context

from .common import formula


def log_probabilities(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, np.float64, keepdims=True)).astype(x.dtype)


@formula
def log_softmax(ctx: Context, x: Array, *, axis: int) -> Array:
    return log_probabilities(x, axis)
