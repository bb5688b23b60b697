"""nn.EmbeddingBag: the sum, mean or maximum of each run of looked-up rows."""

from typing import Any

from placeops.opdefs.composed.scatter import scatter_rows
from placeops.program import Tensor

from ..lowering.common import op
from ..lowering.gradients import gradients
from ..lowering.table import Call
from .entries import Unread, entry, supported

_SUM, _MEAN, _MAX = range(3)


def _bags(
    weight: Tensor,
    factors: Tensor | None,
    ids: Tensor,
    offsets: Tensor,
    count: int,
    mode: int,
    padding_idx: int,
) -> Tensor:
    """Padding, and what follows a last offset that ends the bags, goes into one more bag."""
    starts = op(
        "scatter_add", ids.full(0, (ids.size + 1,)), offsets, offsets.full(1).astype(ids.dtype)
    )
    bag = (op("cumsum", starts)[:-1] - 1).where(ids != padding_idx, count)
    rows = op("embedding", ids, weight)
    rows = rows if factors is None else rows * factors[:, None]
    empty = rows.full(0, (count + 1, weight.shape[1]))
    return scatter_rows(empty, bag, rows, ("add", "mean", "amax")[mode], mode == _SUM)[:count]


@entry("_embedding_bag _embedding_bag_forward_only", scale_grad_by_freq=None, sparse=None)
def _embedding_bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    *,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
    call: Call,
) -> Tensor:
    supported(not any(call.node.outputs[1:]), "its outputs after the first")
    count = offsets.size - include_last_offset
    return _bags(weight, per_sample_weights, ids, offsets, count, mode, padding_idx)


@entry("_embedding_bag_backward")
def _embedding_bag_backward(
    grad: Tensor,
    ids: Tensor,
    offsets: Tensor,
    offset2bag: Unread,
    bag_size: Unread,
    maximum_indices: Unread,
    row_count: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    padding_idx: int,
) -> Any:
    supported(mode != _MAX and not by_frequency, "a maximum, or scale_grad_by_freq")

    def forward(weight: Tensor, factors: Tensor | None, ids: Tensor, offsets: Tensor) -> Tensor:
        return _bags(weight, factors, ids, offsets, grad.shape[0], mode, padding_idx)

    weight = grad.full(0, (row_count, grad.shape[1]))
    return gradients(forward, [weight], grad, [factors, ids, offsets])
