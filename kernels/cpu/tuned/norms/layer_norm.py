"""layer_norm is group_norm of [rows, columns] with one group. Its loops read arrays flat."""

from typing import Any

from placeops.opdefs.common.rows import matrix_shape
from placeops.registry import Context, Staged, TensorMeta

from .group_norm import group_norm, group_norm_grad


def _with_one_group(grouped: Staged) -> Staged:
    def stage(
        ctx: Context, x: TensorMeta, *others: Any, epsilon: float, begin_norm_axis: int
    ) -> Any:
        rows = TensorMeta(matrix_shape(x, begin_norm_axis), x.dtype)
        return grouped.stage(ctx, rows, *others, groups=1, epsilon=epsilon, data_layout="NCHW")

    return Staged(stage)


layer_norm, layer_norm_grad = _with_one_group(group_norm), _with_one_group(group_norm_grad)
