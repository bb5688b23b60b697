import math
from typing import Any

import numpy as np

from placeops.registry import Array, Context, Shape

from .common import centre, column_sums, formula, moments, row_mean, row_std, scaled_product


class _Layout:
    """Converts between x's own shape, [N, C, spatial] and [N, groups, group size]."""

    def __init__(self, shape: Shape, groups: int, data_layout: str) -> None:
        self.channels_last = data_layout == "NHWC"
        batch, channels = shape[0], shape[-1 if self.channels_last else 1]
        spatial = math.prod(shape[1:-1] if self.channels_last else shape[2:])
        self.by_channel = (batch, channels, spatial)
        self.by_group = (batch, groups, channels // groups * spatial)

    def channels(self, tensor: Array) -> Array:
        moved = np.moveaxis(tensor, -1, 1) if self.channels_last else tensor
        return np.ascontiguousarray(moved).reshape(self.by_channel)

    def restore(self, tensor: Array) -> Array:
        by_channel = tensor.reshape(self.by_channel)
        return by_channel.swapaxes(1, 2) if self.channels_last else by_channel


def _channel_sums(terms: Array) -> Array:
    return column_sums(terms.sum(2))


def normalize(
    x: Array, scale: Array, bias: Array, *, groups: int, epsilon: float, data_layout: str
) -> tuple[Array, Array, Array]:
    layout = _Layout(x.shape, groups, data_layout)
    deviations, std, mean, variance = moments(layout.channels(x).reshape(layout.by_group), epsilon)
    y = (deviations / std).reshape(layout.by_channel)
    if scale is not None:
        y = y * scale[:, None]
    if bias is not None:
        y = y + bias[:, None]
    return layout.restore(y), mean, variance


@formula
def group_norm(ctx: Context, *inputs: Array, **attrs: Any) -> tuple[Array, Array, Array]:
    return normalize(*inputs, **attrs)


@formula
def group_norm_grad(
    ctx: Context,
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
) -> tuple[Array, Array, Array]:
    layout = _Layout(x.shape, groups, data_layout)
    deviations = centre(layout.channels(x).reshape(layout.by_group), mean[..., None])
    std = row_std(deviations, variance[..., None], epsilon)
    xn, y_grad = deviations / std, layout.channels(y_grad)
    # g may be out of range where g / std is not.
    scales = [] if scale is None else [scale.repeat(y_grad.shape[2]).reshape(layout.by_group[1:])]
    g, exponent = scaled_product(y_grad.reshape(layout.by_group), *scales, axis=-1)
    std, std_exponent = np.frexp(std)
    x_grad = np.ldexp((g - row_mean(g) - xn * row_mean(g * xn)) / std, exponent - std_exponent)
    scale_grad = _channel_sums(y_grad * xn.reshape(layout.by_channel))
    return layout.restore(x_grad), scale_grad, _channel_sums(y_grad)
