from typing import Any

from placeops.opdefs.activations.cross_entropy_with_softmax import masks
from placeops.program import Tensor

from .common import average, total


def cross_entropy_with_softmax(
    ctx: Any, logits: Tensor, label: Tensor, *, ignore_index: int, axis: int, label_smoothing: float
) -> tuple[Tensor, Tensor]:
    ignored, is_label = masks(logits, label, ignore_index, axis)
    logs = ctx.run_op("placeops::log_softmax", logits, axis=axis)
    # Selected, and not weighted: a masked class would give 0 * -inf.
    loss = -total(logs.where(is_label, 0), axis)
    if label_smoothing:
        even = -average(logs, axis)
        loss = (
            even if label_smoothing == 1 else loss * (1 - label_smoothing) + even * label_smoothing
        )
    return logs.exp(), loss.constant(0).where(ignored, loss)
