from typing import Any

from placeops.opdefs.common.channels import normalized
from placeops.opdefs.norms.batch_norm import (
    as_batch,
    as_one_sample,
    by_channel,
    is_training,
    running_std,
    times_gain,
)
from placeops.program import Tensor


def batch_norm(
    ctx: Any,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    **attrs: Any,
) -> Any:
    x = by_channel(x, attrs["data_format"])
    if not is_training(**attrs):
        out = times_gain(x - mean[:, None], scale, running_std(variance, attrs["epsilon"]))
        return out if bias is None else out + bias[:, None], None, None, None, None
    if not x.size:
        return None, mean, variance, None, None
    sample, layout = as_one_sample(x)
    y, batch_mean, batch_variance = normalized(sample, scale, bias, attrs["epsilon"], layout)
    old, new = attrs["momentum"], 1 - attrs["momentum"]
    running = mean * old + batch_mean * new, variance * old + batch_variance * new
    return as_batch(y, x.shape), *running, batch_mean, batch_variance
