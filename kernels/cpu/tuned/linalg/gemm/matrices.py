"""The products of plain matrices: matmul, mul and fused_gemm_epilogue."""

import math
from collections.abc import Callable

from placeops.kernels.common import broadcast_strides, coalesce
from placeops.registry import Array, Shape, TensorMeta

from ....constants import derived, is_reused
from ...primitives.strided import stage_transpose
from ...runtime.memory import FLOAT32
from .blocked import Rows, stage_gemm
from .dots import LEAST_DEPTH, stage_dots
from .epilogue import ABSENT
from .packing import packed


def stage_product(
    x: Shape,
    y: Shape,
    out: Shape,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    activation: str = "identity",
) -> Callable[..., None]:
    """A function of (x, y, bias, residual, out), for matrices with no size 0."""
    (height, columns), depth = out[-2:], x[-2 if transpose_x else -1]
    is_shared, batch = math.prod(y[:-2]) == 1, []
    if is_shared:  # the batch is one tall matrix
        height = math.prod(out[:-1])
    else:
        batch = coalesce(
            out[:-2], *(broadcast_strides(each, out[:-2] + each[-2:])[:-2] for each in (x, y))
        )
    if is_shared and height == 1 and transpose_y and depth >= LEAST_DEPTH:
        dots = stage_dots(depth, columns, activation)
        return lambda x, y, *rest: dots(x, y, *[ABSENT if each is None else each for each in rest])
    rows = Rows.of_matrix(height, depth)
    gemm = stage_gemm(
        rows, [0], depth, columns, batch=batch, transposed=transpose_y, activation=activation
    )
    rank = len(x)
    by_rows = transpose_x and stage_transpose(
        TensorMeta(x, FLOAT32), (*range(rank - 2), rank - 1, rank - 2)
    )
    layout, stride = ("panels", depth, transpose_y), y[-1]

    def pack(y: Array) -> Array:
        return packed(y, 1, depth, columns, transposed=transpose_y)

    def launch(x: Array, y: Array, bias: Array, residual: Array, out: Array) -> None:
        is_packed = is_shared and is_reused(y)
        gemm(
            0 if is_packed else stride,
            by_rows.run(x) if by_rows else x,
            derived(y, layout, pack) if is_packed else y,
            ABSENT if bias is None else bias,
            ABSENT if residual is None else residual,
            out,
        )

    return launch
