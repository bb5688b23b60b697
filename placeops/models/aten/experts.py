"""The product of a mixture of experts: rows, sorted by group, times their group's matrix."""

from typing import Any

from placeops.program import Tensor

from ..lowering.common import iota, op, tracer_of
from ..lowering.gradients import gradients
from .entries import ENTRIES, entry, supported


def _group_of(positions: Tensor, ends: Tensor) -> Tensor:
    count = (positions[:, None] >= ends).astype(ends.dtype).sum(1)
    return count.minimum(ends.size - 1)


def _grouped(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """x is [rows, k], weights [groups, k, n], and `ends` has where each group's rows end.

    Each group is padded to whole tiles of the mean group's size. However the rows fall, that is
    fewer than two tiles for each group, so no size is read from the device.
    """
    rows, groups, tracer = x.shape[0], ends.size, tracer_of(x)
    if not rows:
        return x.full(0, (0, weights.shape[2]))
    height, tiles = (rows + groups - 1) // groups, min(rows, 2 * groups)
    row, tile, within = (iota(tracer, n).astype(ends.dtype) for n in (rows, tiles, height))
    starts = op("concat", [ends.full(0, (1,)), ends[:-1]])
    tile_counts = (ends - starts + (height - 1)) // height
    tile_ends = op("cumsum", tile_counts)
    padding = (tile_ends - tile_counts) * height - starts  # what lies before each group
    group = _group_of(tile, tile_ends)
    sources = (tile * height - padding.take(group, 0))[:, None] + within
    y = x.take(sources.maximum(0).minimum(rows - 1), 0).matmul(weights.take(group, 0))
    is_grouped = row < ends[-1]
    slots = (row + padding.take(_group_of(row, ends), 0)).where(is_grouped, 0)
    return y.reshape(tiles * height, y.shape[2]).take(slots, 0).where(is_grouped[:, None], 0)


@entry("_grouped_mm", out_dtype=None)
def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor | None) -> Any:
    if ends is None:
        return a.matmul(b)
    supported(a.ndim == 2, "groups of columns")
    if b.ndim == 3:
        return _grouped(a, b, ends)
    # The groups cut the axis of the sum, as in the weights' gradient.
    weights = a.full(0, (ends.size, a.shape[0], b.shape[1]))
    return gradients(lambda w, x, ends: _grouped(x, w, ends), [weights], b, [a.T, ends])


# transformers calls operators of its own where torch's would not take the dtype.
ENTRIES.entry("transformers.grouped_mm_fallback")(_grouped)
ENTRIES.entry("transformers.grouped_mm_fallback_backward")(
    lambda x, weights, ends, grad: gradients(_grouped, [x, weights], grad, [ends])
)
