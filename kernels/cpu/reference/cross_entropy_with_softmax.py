import numpy as np

from placeops.kernels.common import require_indices
from placeops.opdefs.activations.cross_entropy_with_softmax import per_row
from placeops.registry import Array, Context

from .common import formula
from .log_softmax import log_probabilities


@formula
def cross_entropy_with_softmax(
    ctx: Context,
    logits: Array,
    label: Array,
    *,
    ignore_index: int,
    axis: int,
    label_smoothing: float,
) -> tuple[Array, Array]:
    label = label.reshape(per_row(logits.shape, axis))
    ignored = label == ignore_index
    label = np.where(ignored, 0, label)
    bounds = label.min(initial=0), label.max(initial=0)
    require_indices(*bounds, logits.shape[axis], "cross_entropy_with_softmax")
    logs = log_probabilities(logits, axis)
    loss = np.zeros(label.shape)
    if label_smoothing < 1:
        loss -= (1 - label_smoothing) * np.take_along_axis(logs, label, axis)
    if label_smoothing > 0:
        loss -= label_smoothing * logs.mean(axis, np.float64, keepdims=True)
    return np.exp(logs), np.where(ignored, 0, loss)
