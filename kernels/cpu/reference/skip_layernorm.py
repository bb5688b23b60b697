from typing import Any

from placeops.opdefs.common.rows import matrix_shape
from placeops.registry import Array, Context

from .common import formula
from .group_norm import normalize


@formula
def skip_layernorm(
    ctx: Context, x: Array, y: Array, *affine: Array, epsilon: float, begin_norm_axis: int
) -> Any:
    rows = (x + y).reshape(matrix_shape(x, begin_norm_axis))
    scale, bias = (each if each is None else each.ravel() for each in affine)
    return normalize(rows, scale, bias, groups=1, epsilon=epsilon, data_layout="NCHW")[0], rows
