import math
from typing import Any

from placeops.program import Tensor

from .common import average


class _Groups:
    """x as [N, groups, size, spatial] or [N, spatial, groups, size], with no transpose."""

    def __init__(self, x: Tensor, groups: int, data_layout: str) -> None:
        self.channels_last = data_layout == "NHWC"
        batch, channels = x.shape[0], x.shape[-1 if self.channels_last else 1]
        size, spatial = channels // groups, math.prod(x.shape) // (batch * channels)
        self.count = size * spatial
        if self.channels_last:
            self.shape, self.within, self.across = (batch, spatial, groups, size), (1, 3), (0, 1)
            self.per_channel, self.per_group = (1, 1, groups, size), (batch, 1, groups, 1)
        else:
            self.shape, self.within, self.across = (batch, groups, size, spatial), (2, 3), (0, 3)
            self.per_channel, self.per_group = (1, groups, size, 1), (batch, groups, 1, 1)

    def spread(self, statistic: Tensor) -> Tensor:
        """Expands a group's statistic to its channels in NHWC, where whole rows go faster."""
        return statistic + statistic.full(0, self.per_channel) if self.channels_last else statistic

    def centred(self, x: Tensor, rough_mean: Tensor) -> tuple[Tensor, Tensor]:
        """(x - mean, mean). It centres twice, since a large mean's own rounding matters."""
        deviations = x - self.spread(rough_mean)
        residual = average(deviations, *self.within)
        return deviations - self.spread(residual), rough_mean + residual

    def std(self, variance: Tensor, epsilon: float) -> Tensor:
        # The bound holds even for an epsilon that rounds to 0.
        return self.spread((variance + epsilon).sqrt().maximum(math.sqrt(epsilon)))


def group_norm(
    ctx: Any,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    groups: int,
    epsilon: float,
    data_layout: str,
) -> Any:
    if 0 in x.shape:
        return None, None, None
    view = _Groups(x, groups, data_layout)
    x = x.reshape(*view.shape)
    # Measured from one of its own elements, a constant group is exactly 0, however large.
    top = x.max(view.within, keepdims=True).detach()
    deviations, mean = view.centred(x, top + average(x - view.spread(top), *view.within))
    # Beside the largest, their squares neither overflow nor vanish.
    peak = deviations.max(view.within, keepdims=True).detach()
    scaled = deviations.div_no_nan(view.spread(peak))
    variance = average(scaled * scaled, *view.within) * peak * peak
    y = deviations / view.std(variance, epsilon)
    y = y if scale is None else y * scale.reshape(*view.per_channel)
    return y if bias is None else y + bias.reshape(*view.per_channel), mean, variance


def group_norm_grad(
    ctx: Any,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    y_grad: Tensor,
    *,
    groups: int,
    epsilon: float,
    data_layout: str,
) -> Any:
    if 0 in x.shape:
        return None, None, None
    view = _Groups(x, groups, data_layout)
    std = view.std(variance.reshape(*view.per_group), epsilon)
    xn = view.centred(x.reshape(*view.shape), mean.reshape(*view.per_group))[0] / std
    y_grad = y_grad.reshape(*view.shape)
    g = y_grad if scale is None else y_grad * scale.reshape(*view.per_channel)
    g_mean, slope = (view.spread(average(each, *view.within)) for each in (g, g * xn))
    return (g - g_mean - xn * slope) / std, (y_grad * xn).sum(view.across), y_grad.sum(view.across)
