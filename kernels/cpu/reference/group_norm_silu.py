from typing import Any

import numpy as np

from placeops.opdefs.common.activation import SATURATED
from placeops.registry import Array, Context

from .common import formula
from .group_norm import normalize
from .silu import sigmoid


@formula
def group_norm_silu(ctx: Context, *inputs: Array, **attrs: Any) -> Array:
    normed = normalize(*inputs, **attrs)[0]
    return np.maximum(normed, -SATURATED) * sigmoid(normed)
