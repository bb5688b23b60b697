"""Operators whose results have a size that depends on values."""

from placeops.program import Tensor

from ..lowering import selection
from ..lowering.detection import non_max_suppression
from ..lowering.table import Call, Flag
from .entries import entry

entry("NonZero")(lambda x: selection.nonzero(x, 0))
entry("Compress")(lambda x, condition, *, axis=None: selection.compress(x, condition, axis))
entry("Unique")(lambda x, *, axis=None, sorted=1: selection.unique(x, axis, sorted))


@entry("NonMaxSuppression")
def _non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou: Tensor | None = None,
    least: Tensor | None = None,
    *,
    call: Call,
    center_point_box: Flag = 0,
) -> Tensor:
    """A box is two opposite corners, or a center and two sides."""
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (a.minimum(b), a.maximum(b))
    is_valid = scores == scores if least is None else scores > least.reshape(())
    iou = boxes.constant(0) if iou is None else iou.reshape(())
    most = call.constant(0) if most is None else most.reshape(())
    return non_max_suppression(low, high, scores, is_valid, iou, most)
