from typing import Any

import numpy as np

from placeops.opdefs.norms.batch_norm import by_channel, is_training
from placeops.registry import Array, Context

from .common import formula, moments, std_of


def _gains(scale: Array, std: Array) -> list[Array]:
    """scale / std, as two factors of one size if any quotient is out of range."""
    gain, info = scale / std, np.finfo(std.dtype)
    if not (lost := (scale != 0) & (abs(gain) < info.tiny) | np.isinf(gain)).any():
        return [gain]
    root = np.sqrt(abs(scale)) / np.sqrt(std)
    return [np.where(lost, np.copysign(root, scale), gain), np.where(lost, root, 1)]


@formula
def batch_norm(
    ctx: Context, x: Array, mean: Array, variance: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    x = by_channel(x, attrs["data_format"])
    outer, channels, inner = x.shape
    if is_training(**attrs):
        rows = x.swapaxes(0, 1).copy().reshape(channels, outer * inner)
        deviations, std, *batch = moments(rows, attrs["epsilon"])
        out = deviations.reshape(channels, outer, inner).swapaxes(0, 1)
        std, batch = std[:, 0], [each[:, 0] for each in batch]
        kept = attrs["momentum"] if x.size else 1
        running = mean * kept + batch[0] * (1 - kept), variance * kept + batch[1] * (1 - kept)
        statistics = *running, *batch
    else:
        out, statistics = x - mean[:, None], (None,) * 4
        std = std_of(variance, attrs["epsilon"], x)
    for gain in _gains(np.ones_like(std) if scale is None else scale, std):
        out *= gain[:, None]
    if bias is not None:
        out += bias[:, None]
    return out, *statistics
