"""Non-maximum suppression, with no loop over the boxes."""

import math

from placeops.program import Tensor
from placeops.registry import require

from .common import constant, host_number, host_values, iota, op, op_outputs, tracer_of
from .selection import count_true, true_positions, unravel

_FIRST_SWEEPS = 4


def _overlaps(low: Tensor, high: Tensor, threshold: Tensor) -> Tensor:
    """[..., i, j]: is the intersection over union of two boxes above the threshold?"""

    def pairs(x: Tensor) -> tuple[Tensor, Tensor]:
        return x[..., None], x[..., None, :]

    def shared(axis: int) -> Tensor:
        ends, starts = pairs(high[..., axis]), pairs(low[..., axis])
        return (Tensor.minimum(*ends) - Tensor.maximum(*starts)).maximum(0)

    sides = high - low
    common, areas = shared(0) * shared(1), pairs(sides[..., 0] * sides[..., 1])
    return (common > 0) & (common / (areas[0] + areas[1] - common) > threshold)


def non_max_suppression(
    low: Tensor, high: Tensor, scores: Tensor, is_valid: Tensor, iou: Tensor, most: Tensor
) -> Tensor:
    """Rows of (sample, class, box), by falling score within a class.

    `low` and `high` are [samples, boxes, 2], and `scores` [samples, classes, boxes]. A box stays if
    no better one that stays overlaps it. Each sweep applies that rule to all boxes at once, and
    settles at least one more of them; the sweeps double until one changes nothing.
    """
    tracer, (samples, classes, boxes) = tracer_of(scores), scores.shape
    problem = f"boxes {low.shape[:-1]} do not go with scores {scores.shape}."
    require(low.shape[:-1] == (samples, boxes), problem)
    count = host_number(count_true(is_valid, -1).max()) if scores.size else 0
    if not count:
        return iota(tracer, 0).reshape(0, 3)
    order = op_outputs("topk", scores.where(is_valid, -math.inf), k=count, axis=-1)[1]
    corners = (op("take_along_axis", x[:, None], order[..., None], axis=2) for x in (low, high))
    rank = iota(tracer, count)
    beats = _overlaps(next(corners), next(corners), iou) & (rank[:, None] < rank)
    stays = candidates = rank < count_true(is_valid, -1).astype("int64")[..., None]
    sweeps, known = _FIRST_SWEEPS, tracer.known(most)
    if known is not None:  # exporters write the largest int64, which a device may not hold
        most = constant(tracer, min(known.item(), 2**31 - 1))
    while True:
        for _ in range(sweeps):
            last, stays = stays, candidates & ~(beats & stays[..., None]).max(-2)
        chosen = stays & (op("cumsum", stays.astype("int64")) <= most)
        changed, kept = host_values(op("stack", [count_true(last != stays), count_true(chosen)]))
        if not changed:
            break
        sweeps *= 2
    flat = true_positions(chosen.reshape(stays.size), kept)
    rows = unravel(flat // count, (samples, classes), 1)
    return op("concat", [rows, order.reshape(order.size).take(flat, 0)[:, None]], axis=1)
