from typing import Any

import numpy as np

from placeops.opdefs.images.pool2d import PoolAxis, pool_axes
from placeops.registry import Array, Context

from .common import formula


def _reduce(x: Array, along: PoolAxis, ufunc: np.ufunc, identity: float, dtype: Any) -> Array:
    """Python loops over the windows or over their taps, whichever are fewer."""
    start, stop, _ = along.bounds()
    x = np.moveaxis(x, along.axis, 0)
    out = np.full_like(x, identity, dtype, shape=(along.out_size, *x.shape[1:]))
    taps = (stop - start).max()
    if along.out_size <= taps:
        for out_index, window in enumerate(map(slice, start, stop)):
            out[out_index] = ufunc.reduce(x[window], 0, dtype, initial=identity)
    else:
        for tap in range(taps):
            values = x[np.minimum(start + tap, along.size - 1)]
            values[start + tap >= stop] = identity
            ufunc(out, values, out=out)
    return np.moveaxis(out, 0, along.axis)


@formula
def pool2d(ctx: Context, x: Array, *, pooling_type: str, **attrs: Any) -> Array:
    for along in pool_axes(x.shape, **attrs):
        if pooling_type == "max":
            x = _reduce(x, along, np.maximum, -np.inf, x.dtype)
        else:
            x = _reduce(x, along, np.add, 0, np.float64) / along.along(along.bounds()[2])
    return x
