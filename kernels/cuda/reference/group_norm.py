from typing import Any

import cupy as cp

from placeops.registry import Array

from .common import in_float64, scaled_by_max_abs


def _grouped(x: Array, groups: int, data_layout: str) -> Array:
    """Reshapes x to [N, groups, channels per group, spatial]."""
    x = x if data_layout == "NCHW" else cp.moveaxis(x, -1, 1)
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, -1)


def _ungrouped(x: Array, data_layout: str) -> Array:
    return x if data_layout == "NCHW" else cp.moveaxis(x, -1, 1)


def _group_mean(x: Array) -> Array:
    return x.mean((2, 3), keepdims=True)


@in_float64
def group_norm(
    x: Array, scale: Array, bias: Array, *, groups: int, epsilon: float, data_layout: str
) -> Any:
    x = _grouped(x, groups, data_layout)
    first = x[:, :, :1, :1]
    rough = first + _group_mean(x - first)
    residual = _group_mean(x - rough)
    centred = (x - rough) - residual
    scaled, peak = scaled_by_max_abs(centred, (2, 3))
    variance = _group_mean(scaled * scaled) * peak * peak
    y = centred / cp.sqrt(variance + epsilon)
    y = y if scale is None else y * scale.reshape(groups, -1, 1)
    y = y if bias is None else y + bias.reshape(groups, -1, 1)
    return _ungrouped(y, data_layout), rough + residual, variance


@in_float64
def group_norm_grad(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    y_grad: Array,
    *,
    groups: int,
    epsilon: float,
    data_layout: str,
) -> Any:
    y_grad = _grouped(y_grad, groups, data_layout)
    std = cp.sqrt(variance + epsilon)[..., None, None]
    centred = _grouped(x, groups, data_layout) - mean[..., None, None]
    xn = (centred - _group_mean(centred)) / std
    g = y_grad if scale is None else y_grad * scale.reshape(groups, -1, 1)
    x_grad = (g - _group_mean(g) - xn * _group_mean(g * xn)) / std
    return _ungrouped(x_grad, data_layout), (y_grad * xn).sum((0, 3)), y_grad.sum((0, 3))
