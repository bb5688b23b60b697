from collections.abc import Callable
from typing import Any

from placeops.opdefs.common.rows import matrix_shape
from placeops.program import Tensor

from .group_norm import group_norm, group_norm_grad


def _with_one_group(grouped: Callable[..., Any]) -> Callable[..., Any]:
    def formula(ctx: Any, x: Tensor, *others: Tensor, epsilon: float, begin_norm_axis: int) -> Any:
        rows = x.reshape(*matrix_shape(x, begin_norm_axis))
        return grouped(ctx, rows, *others, groups=1, epsilon=epsilon, data_layout="NCHW")

    return formula


layer_norm, layer_norm_grad = _with_one_group(group_norm), _with_one_group(group_norm_grad)
