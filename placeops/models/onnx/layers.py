"""Normalizations, softmax and losses."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from placeops.program import Tensor
from placeops.registry import Shape, compute_dtype, require

from ..lowering.common import (
    axes_of,
    axis_of,
    iota,
    on_axis,
    op,
    op_outputs,
    tracer_of,
)
from ..lowering.formulas import in_compute_dtype, norm, widened
from ..lowering.pooling import average_pool
from ..lowering.table import Call, Flag
from ..lowering.windows import sliding
from .entries import entry

_Reduction: TypeAlias = Literal["none", "sum", "mean"]


def _softmax(x: Tensor, axis: int) -> Tensor:
    return op("softmax", x, axis=axis)


@in_compute_dtype
def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """Keep results near 0 to a relative error, as ONNX's tests ask.

    Our op bounds only the absolute error, so a class that has most of the probability gets
    log1p(-(the probability of the others)).
    """
    logs = op("log_softmax", x, axis=axis)
    is_top = logs > -0.5
    others = logs.constant(0).where(is_top, logs.exp()).sum(axis, keepdims=True)
    return op("log1p", 0 - others.minimum(0.5)).where(is_top, logs)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.ndim)
    if not x.size:
        return x
    classes = on_axis(iota(tracer_of(x), x.shape[axis]), axis, x.ndim)
    return op("equal", classes, x.argmax(axis, keepdims=True)).astype(x.dtype)


@entry("Softmax LogSoftmax Hardmax")
def softmax(x: Tensor, *, call: Call, axis: int | None = None) -> Tensor:
    normalize = {"Softmax": _softmax, "LogSoftmax": _log_softmax}.get(call.node.kind, _hardmax)
    if call.node.opset >= 13:
        return normalize(x, -1 if axis is None else axis)
    # Before opset 13, it is over all axes from this one on.
    axis = axis_of(1 if axis is None else axis, x.ndim)
    rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    return normalize(rows, -1).reshape(x.shape)


def _root_mean_square(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    return norm(x / math.sqrt(count), 2, axes, True)


@entry("MeanVarianceNormalization")
@in_compute_dtype
def mean_variance_norm(x: Tensor, *, axes: Shape = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    """ONNX's own function takes E[x^2] - E[x]^2, which cancels when the mean is large."""
    chosen = axes_of(axes or range(x.ndim), x.ndim)
    centred = x - x.mean(chosen, keepdims=True)
    centred = centred - centred.mean(chosen, keepdims=True)  # what rounding the mean left
    return centred / (_root_mean_square(centred, chosen) + epsilon)


@entry("LpNormalization")
@in_compute_dtype
def lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    return x.div_no_nan(norm(x, p, [axis_of(axis, x.ndim)], True))


@entry("LRN")
@in_compute_dtype
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = (x * x).reshape(x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
    pads = [((size - 1) // 2, size // 2), (0, 0)]
    mean = average_pool(squares, sliding(squares.shape[2:], [size, 1], pads=pads), pads)
    return x / (bias + alpha * mean.reshape(x.shape)) ** beta


def _affine_parameters(x: Tensor, axis: int, vectors: list[Tensor]) -> list[Tensor] | None:
    """Reshape a norm's scale and bias for our ops. Return None if they vary from row to row."""
    row = x.shape[axis:]
    if any(math.prod(each.shape[: -len(row)]) != 1 for each in vectors):
        return None
    return [each.reshape(each.shape[-len(row) :]).broadcast_to(row) for each in vectors]


@entry("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    call: Call,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> tuple[Tensor, ...]:
    axis = axis_of(axis, x.ndim)
    fused = _affine_parameters(x, axis, [scale] if bias is None else [scale, bias])
    source = x if fused else widened(x)
    attrs = {"begin_norm_axis": axis, "epsilon": epsilon}
    y, mean, variance = op_outputs("layer_norm", source, *fused or (), **attrs)
    if not fused:
        y = y * widened(scale)
        y = (y if bias is None else y + widened(bias)).astype(x.dtype)
    kept = (*x.shape[:axis], *[1] * (x.ndim - axis))
    mean, variance = mean.reshape(kept), variance.reshape(kept)
    deviation = (variance + epsilon).sqrt()
    if call.has_output(2):  # the variance overflows long before its root does
        large = _root_mean_square(widened(x) - mean, range(axis, x.ndim))
        deviation = deviation.where(variance < math.inf, large)
    return y, mean.astype("float32"), (1 / deviation).astype("float32")


@entry("RMSNormalization")
def rms_norm(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor:
    axis = axis_of(axis, x.ndim)
    fused = _affine_parameters(x, axis, [scale]) if scale.dtype == x.dtype else None
    y = op("rms_norm", x, *fused or (), begin_norm_axis=axis, epsilon=epsilon)
    return y if fused else y.astype(scale.dtype) * scale


@entry("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    call: Call,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor:
    if call.node.opset < 21:  # scale and bias then had one value for each group
        groups = num_groups, x.shape[1] // num_groups
        scale, bias = (each[:, None].broadcast_to(groups).reshape(-1) for each in (scale, bias))
    return op("group_norm", x, scale, bias, groups=num_groups, epsilon=epsilon)


@entry("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return op("instance_norm", x, scale, bias, epsilon=epsilon)


@entry("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = 0,
) -> tuple[Tensor, ...]:
    vectors = [each.astype(compute_dtype(x.dtype)) for each in (mean, variance, scale, bias)]
    y, *running = op_outputs(
        "batch_norm",
        x[:, None] if x.ndim == 1 else x,
        *vectors,
        is_test=not training_mode,
        use_global_stats=not training_mode,
        momentum=momentum,
        epsilon=epsilon,
    )[: 3 if training_mode else 1]
    return y.reshape(x.shape), *(each.astype(mean.dtype) for each in running)


@entry("NegativeLogLikelihoodLoss")
def nll_loss(
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: _Reduction = "mean",
) -> Tensor:
    expected = (x.shape[0], *x.shape[2:])
    require(labels.shape == expected, f"labels must have shape {expected}, got {labels.shape}.")
    is_counted = x.constant(np.True_) if ignore_index is None else labels != ignore_index
    labels = labels.where(is_counted, 0)
    losses = -widened(op("take_along_axis", x, labels[:, None], axis=1)[:, 0])
    class_weights = losses.full(1) if weights is None else widened(weights).take(labels, 0)
    losses = (losses * class_weights).where(is_counted, 0)
    if reduction == "none":
        return losses.astype(x.dtype)
    total: Tensor = losses.sum()
    if reduction == "mean":
        total = total / class_weights.where(is_counted, 0).sum()
    return total.astype(x.dtype)


@entry("SoftmaxCrossEntropyLoss")
def cross_entropy(
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: _Reduction = "mean",
) -> tuple[Tensor, ...]:
    log_prob = _log_softmax(widened(x), 1)
    loss = nll_loss(log_prob, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return loss.astype(x.dtype), log_prob.astype(x.dtype)
