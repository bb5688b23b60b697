import math
from typing import Any

import cupy as cp
import numpy as np

from placeops.registry import Array

from .common import in_float64, scaled_product


def _grouped(x: Array, groups: int, data_layout: str) -> Array:
    """Reshapes x to [N, groups, channels per group, spatial]."""
    x = x if data_layout == "NCHW" else cp.moveaxis(x, -1, 1)
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, -1)


def _ungrouped(x: Array, data_layout: str) -> Array:
    return x if data_layout == "NCHW" else cp.moveaxis(x, -1, 1)


def _group_mean(x: Array) -> Array:
    return x.mean((2, 3), keepdims=True)


def _variance_and_std(centred: Array, floor: Array | float) -> tuple[Array, Array]:
    """std is NaN below the normal range, where the mean's own rounding spoils the deviations."""
    scaled, exponent = scaled_product(centred, axis=(2, 3))
    mean_square = _group_mean(scaled * scaled)
    std = cp.hypot(cp.ldexp(cp.sqrt(mean_square), exponent), floor)
    return cp.ldexp(mean_square, 2 * exponent), cp.where(std < np.finfo("f8").tiny, np.nan, std)


@in_float64
def group_norm(
    x: Array, scale: Array, bias: Array, *, groups: int, epsilon: float, data_layout: str
) -> Any:
    x = _grouped(x, groups, data_layout)
    # Times this power of two, no difference overflows, nor a sum of them.
    width = x.max((2, 3), keepdims=True) - x.min((2, 3), keepdims=True)
    shrink = cp.where(width > 2.0**512, 2.0**-64, 1.0)
    x = x * shrink
    first = x[:, :, :1, :1]
    rough = first + _group_mean(x - first)
    residual = _group_mean(x - rough)
    centred = (x - rough) - residual
    variance, std = _variance_and_std(centred, math.sqrt(epsilon) * shrink)
    y = centred / std
    y = y if scale is None else y * scale.reshape(groups, -1, 1)
    y = y if bias is None else y + bias.reshape(groups, -1, 1)
    return _ungrouped(y, data_layout), (rough + residual) / shrink, variance / shrink / shrink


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
    centred = _grouped(x, groups, data_layout) - mean[..., None, None]
    centred, total = centred - _group_mean(centred), (variance + epsilon)[..., None, None]
    # The variance may have been saved in float32, and have left its range.
    lost = (total < np.finfo("f4").tiny) | cp.isinf(total)
    std = cp.where(lost, _variance_and_std(centred, math.sqrt(epsilon))[1], cp.sqrt(total))
    xn, scales = centred / std, [] if scale is None else [scale.reshape(groups, -1, 1)]
    (g, exponent), (std, std_exponent) = scaled_product(y_grad, *scales, axis=(2, 3)), cp.frexp(std)
    x_grad = (g - _group_mean(g) - xn * _group_mean(g * xn)) / std
    x_grad = _ungrouped(cp.ldexp(x_grad, exponent - std_exponent), data_layout)
    return x_grad, (y_grad * xn).sum((0, 3)), y_grad.sum((0, 3))
