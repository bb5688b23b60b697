"""Normalizations, softmax and losses."""

import math
from typing import Any, Literal, TypeAlias

from placeops.program import Tensor
from placeops.registry import compute_dtype, require

from .common import Call, Flag, axis_of, op, operator, widened
from .elementwise import log1p

_Reduction: TypeAlias = Literal["none", "sum", "mean"]


def _softmax(call: Call, x: Tensor, axis: int) -> Any:
    return op("softmax", x, axis=axis)


def _log_softmax(call: Call, x: Tensor, axis: int) -> Any:
    """ONNX holds a result near 0 to a relative error, and our op only to an absolute one.

    So the one class that may have most of the probability gets log(1 - that of the others).
    """
    logs = op("log_softmax", widened(x), axis=axis)
    is_top = logs > -0.5
    others = logs.constant(0).where(is_top, logs.exp()).sum(axis, keepdims=True)
    return log1p(call, 0 - others.minimum(0.5)).where(is_top, logs).astype(x.dtype)


@operator("Softmax", "LogSoftmax")
def softmax(call: Call, x: Tensor, *, axis: int | None = None) -> Any:
    normalized = _softmax if call.node.kind == "Softmax" else _log_softmax
    if call.opset >= 13:
        return normalized(call, x, -1 if axis is None else axis)
    # Until then, it was over all axes from this one on.
    axis = axis_of(1 if axis is None else axis, x.ndim)
    rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    return normalized(call, rows, -1).reshape(x.shape)


def _per_column(x: Tensor, axis: int, vectors: list[Tensor]) -> list[Tensor] | None:
    """In the shape of a row, as the fused ops take them, unless they differ from row to row."""
    row = x.shape[axis:]
    if any(math.prod(each.shape[: -len(row)]) != 1 for each in vectors):
        return None
    return [each.reshape(each.shape[-len(row) :]).broadcast_to(row) for each in vectors]


@operator("LayerNormalization")
def layer_norm(
    call: Call,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> list[Tensor]:
    axis = axis_of(axis, x.ndim)
    fused = _per_column(x, axis, [scale] if bias is None else [scale, bias])
    y, mean, variance = op("layer_norm", x, *fused or (), begin_norm_axis=axis, epsilon=epsilon)
    if not fused:
        y = y * scale if bias is None else y * scale + bias
    kept = (*x.shape[:axis], *[1] * (x.ndim - axis))
    statistics = mean, 1 / (variance + epsilon).sqrt()
    return [y, *(each.reshape(kept).astype("float32") for each in statistics)]


@operator("RMSNormalization")
def rms_norm(
    call: Call,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Any:
    axis = axis_of(axis, x.ndim)
    fused = _per_column(x, axis, [scale]) if scale.dtype == x.dtype else None
    y = op("rms_norm", x, *fused or (), begin_norm_axis=axis, epsilon=epsilon).y
    return y if fused else y.astype(scale.dtype) * scale


@operator("GroupNormalization")
def group_norm(
    call: Call,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Any:
    if call.opset < 21:  # they had a value for each group
        groups = num_groups, x.shape[1] // num_groups
        scale, bias = (each[:, None].broadcast_to(groups).reshape(-1) for each in (scale, bias))
    return op("group_norm", x, scale, bias, groups=num_groups, epsilon=epsilon).y


@operator("InstanceNormalization")
def instance_norm(
    call: Call, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Any:
    return op("instance_norm", x, scale, bias, epsilon=epsilon)


@operator("BatchNormalization")
def batch_norm(
    call: Call,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = 0,
) -> list[Tensor]:
    vectors = [each.astype(compute_dtype(x.dtype)) for each in (mean, variance, scale, bias)]
    y, *running = op(
        "batch_norm",
        x[:, None] if x.ndim == 1 else x,
        *vectors,
        is_test=not training_mode,
        use_global_stats=not training_mode,
        momentum=momentum,
        epsilon=epsilon,
    )[: 3 if training_mode else 1]
    return [y.reshape(x.shape), *(each.astype(mean.dtype) for each in running)]


@operator("NegativeLogLikelihoodLoss")
def nll_loss(
    call: Call,
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: _Reduction = "mean",
) -> Tensor:
    expected = (x.shape[0], *x.shape[2:])
    require(labels.shape == expected, f"labels must have shape {expected}, got {labels.shape}.")
    counts = call.constant(True) if ignore_index is None else labels != ignore_index
    labels = labels.where(counts, 0)
    losses = -widened(op("take_along_axis", x, labels[:, None], axis=1)[:, 0])
    shares = losses.full(1) if weights is None else widened(weights).take(labels, 0)
    losses = (losses * shares).where(counts, 0)
    if reduction == "none":
        return losses.astype(x.dtype)
    total: Tensor = losses.sum()
    return (total if reduction == "sum" else total / shares.where(counts, 0).sum()).astype(x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy(
    call: Call,
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: _Reduction = "mean",
) -> list[Tensor]:
    log_prob = _log_softmax(call, x, 1)
    loss = nll_loss(call, log_prob, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return [loss, log_prob]
