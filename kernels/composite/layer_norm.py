import functools
from typing import Any

from placeops.opdefs.rowkit import matrix_shape
from placeops.registry import Context

from .group_norm import group_norm, group_norm_grad
from .term import Composite, Term


def _with_one_group(grouped: Composite) -> Composite:
    @functools.partial(Composite, primitives=grouped.primitives)
    def formula(ctx: Context, x: Term, *others: Term, epsilon: float, begin_norm_axis: int) -> Any:
        rows = x.reshape(*matrix_shape(x, begin_norm_axis))
        return grouped.formula(ctx, rows, *others, groups=1, epsilon=epsilon, data_layout="NCHW")

    return formula


layer_norm, layer_norm_grad = _with_one_group(group_norm), _with_one_group(group_norm_grad)
