from typing import Any

from placeops.opdefs.norms.batch_norm import by_channel, is_training
from placeops.registry import Array, Context

from .common import centre, formula, mean_square, shifted_mean, std_of


@formula
def batch_norm(
    ctx: Context, x: Array, mean: Array, variance: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    x = by_channel(x, attrs["data_format"])
    outer, channels, inner = x.shape
    if is_training(**attrs):
        rows = x.swapaxes(0, 1).copy().reshape(channels, outer * inner)
        batch_mean = shifted_mean(rows)
        deviations = centre(rows, batch_mean)
        out = deviations.reshape(channels, outer, inner).swapaxes(0, 1)
        batch = batch_mean[:, 0], mean_square(deviations)[:, 0]
        kept = attrs["momentum"] if x.size else 1
        running = mean * kept + batch[0] * (1 - kept), variance * kept + batch[1] * (1 - kept)
        statistics, variance = (*running, *batch), batch[1]
    else:
        out, statistics = x - mean[:, None], (None,) * 4
    out *= ((1 if scale is None else scale) / std_of(variance, attrs["epsilon"], x))[:, None]
    if bias is not None:
        out += bias[:, None]
    return out, *statistics
