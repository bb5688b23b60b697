from typing import Any

from placeops.opdefs.common.rows import matrix_shape
from placeops.registry import Array, Context

from .group_norm import group_norm, group_norm_grad


def _flat(vector: Array) -> Array:
    return None if vector is None else vector.ravel()


def layer_norm(
    ctx: Context, x: Array, scale: Array, bias: Array, *, epsilon: float, begin_norm_axis: int
) -> Any:
    rows = x.reshape(matrix_shape(x, begin_norm_axis))
    return group_norm(
        ctx, rows, _flat(scale), _flat(bias), groups=1, epsilon=epsilon, data_layout="NCHW"
    )


def layer_norm_grad(
    ctx: Context,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    y_grad: Array,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> Any:
    rows = x.reshape(matrix_shape(x, begin_norm_axis))
    saved = rows, _flat(scale), _flat(bias), mean.reshape(-1, 1), variance.reshape(-1, 1)
    return group_norm_grad(ctx, *saved, y_grad, groups=1, epsilon=epsilon, data_layout="NCHW")
