import math
from typing import Any

from placeops.registry import Context

from .term import Term, composite

_CENTRING = "add subtract multiply divide maximum sqrt reduce_mean"


class _Groups:
    """x as [N, groups, size, spatial] or [N, spatial, groups, size], with no transpose."""

    def __init__(self, x: Term, groups: int, data_layout: str) -> None:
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

    def spread(self, statistic: Term) -> Term:
        """With channels last, a value per channel broadcasts along whole rows, which is faster."""
        return (
            statistic + statistic.constant(0, self.per_channel) if self.channels_last else statistic
        )

    def centred(self, x: Term, rough_mean: Term) -> tuple[Term, Term]:
        """x - mean and the mean. At a large offset the mean's rounding matters: centre twice."""
        deviations = x - self.spread(rough_mean)
        residual = deviations.mean(*self.within)
        return deviations - self.spread(residual), rough_mean + residual

    def std(self, variance: Term, epsilon: float) -> Term:
        # The bound holds even for an epsilon that rounds to 0.
        return self.spread((variance + epsilon).sqrt().at_least(math.sqrt(epsilon)))


@composite(f"{_CENTRING} div_no_nan reduce_max")
def group_norm(
    ctx: Context,
    x: Term,
    scale: Term | None,
    bias: Term | None,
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
    top = x.max(*view.within)
    deviations, mean = view.centred(x, top + (x - view.spread(top)).mean(*view.within))
    peak = deviations.max(*view.within)  # beside which their squares neither overflow nor vanish
    scaled = deviations.over(view.spread(peak))
    variance = (scaled * scaled).mean(*view.within) * peak * peak
    if ctx.outputs.y is None:
        return None, mean, variance
    y = deviations / view.std(variance, epsilon)
    y = y if scale is None else y * scale.reshape(*view.per_channel)
    return y if bias is None else y + bias.reshape(*view.per_channel), mean, variance


@composite(f"{_CENTRING} reduce_sum")
def group_norm_grad(
    ctx: Context,
    x: Term,
    scale: Term | None,
    bias: Term | None,
    mean: Term,
    variance: Term,
    y_grad: Term,
    *,
    groups: int,
    epsilon: float,
    data_layout: str,
) -> Any:
    if 0 in x.shape:
        return None, None, None
    view, wanted = _Groups(x, groups, data_layout), ctx.outputs
    std = view.std(variance.reshape(*view.per_group), epsilon)
    xn = view.centred(x.reshape(*view.shape), mean.reshape(*view.per_group))[0] / std
    y_grad, x_grad = y_grad.reshape(*view.shape), None
    if wanted.x_grad:
        g = y_grad if scale is None else y_grad * scale.reshape(*view.per_channel)
        g_mean, slope = (view.spread(each.mean(*view.within)) for each in (g, g * xn))
        x_grad = (g - g_mean - xn * slope) / std
    scale_grad = wanted.scale_grad and (y_grad * xn).sum(*view.across)
    return x_grad, scale_grad, wanted.bias_grad and y_grad.sum(*view.across)
