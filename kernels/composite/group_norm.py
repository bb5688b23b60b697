import itertools
import math
from typing import Any

from placeops.opdefs.common.ranges import SMALL_EPSILON, finite_or_nan, loss_scale, normal_or_nan
from placeops.program import Tensor
from placeops.registry import float_info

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
        shape = (*statistic.shape[:-1], self.shape[-1])
        return statistic.broadcast_to(shape) if self.channels_last else statistic

    def centred(self, x: Tensor, rough_mean: Tensor) -> tuple[Tensor, Tensor]:
        """(x - mean, mean). It centres twice, since a large mean's own rounding matters."""
        deviations = x - self.spread(rough_mean)
        residual = average(deviations, *self.within)
        return deviations - self.spread(residual), rough_mean + residual


def _std(mean_square: Tensor, unit: Tensor, floor: Tensor | float) -> Tensor:
    """sqrt(mean_square * unit² + floor²), where either term may be out of range.

    It is NaN below the normal range, where the mean's own rounding spoils the deviations.
    """
    larger = unit.maximum(floor)
    ratio, root = unit / larger, floor / larger
    return normal_or_nan((mean_square * ratio * ratio + root * root).sqrt() * larger)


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
    # Times this power of two, no difference overflows, nor a sum of them.
    bits = next(k for k in itertools.count() if 4 * view.count < 2**k)  # bit_length fixes a size
    shrink: Tensor | float = 2.0**-bits
    if epsilon < float(float_info(x.dtype).tiny):  # it would not hide what that rounds away
        width = x.max(view.within, keepdims=True) - x.min(view.within, keepdims=True)
        shrink = x.constant(shrink).where(width > 2.0**64, 1)
    x = x * shrink
    # Measured from one of its own elements, a constant group is exactly 0, however large.
    top = x.max(view.within, keepdims=True).detach()
    gap = average(view.spread(top) - x, *view.within)
    deviations, mean = view.centred(x, top - gap)
    # Beside the largest, their squares neither overflow nor vanish.
    peak = gap.detach()
    scaled = deviations.div_no_nan(view.spread(peak))
    mean_square = average(scaled * scaled, *view.within)
    y = deviations / view.spread(_std(mean_square, peak, math.sqrt(epsilon) * shrink))
    mean, variance = mean / shrink, mean_square * (peak / shrink) * (peak / shrink)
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
    deviations = view.centred(x.reshape(*view.shape), mean.reshape(*view.per_group))[0]
    # A variance that has overflowed tells nothing, and one that has underflowed only a bound.
    std = finite_or_nan((variance.reshape(*view.per_group) + epsilon).sqrt())
    if epsilon < (tiny := float(float_info(x.dtype).tiny)):
        unit = std.maximum(tiny**0.625).detach()
        scaled = deviations / view.spread(unit)
        std = _std(average(scaled * scaled, *view.within), unit, math.sqrt(epsilon))
    xn = deviations / view.spread(std)
    g = y_grad = y_grad.reshape(*view.shape)
    if epsilon < SMALL_EPSILON:
        factor = loss_scale(std)
        g, std = g * view.spread(factor), std * factor
    g = g if scale is None else g * scale.reshape(*view.per_channel)
    g_mean, slope = (view.spread(finite_or_nan(average(v, *view.within))) for v in (g, g * xn))
    x_grad = (g - g_mean - xn * slope) / view.spread(std)
    return x_grad, (y_grad * xn).sum(view.across), y_grad.sum(view.across)
