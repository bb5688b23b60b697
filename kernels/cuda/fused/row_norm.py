"""Launches row_norm.cu, for layer_norm and rms_norm."""

from collections.abc import Callable
from typing import Any

import cupy as cp

from placeops.kernels.common import all_zeros, ceil_div
from placeops.opdefs.rowkit import matrix_shape
from placeops.registry import Array, Context, TensorMeta, compute_dtype

from .launch import WARP, Launch, new, vectorised
from .sources import Instance
from .walks import THREADS, band_columns, is_wide, over_rows, parts_for

_NORMALISER, _PAIR = 3, 2
"""The number of Reals in each struct of that name."""


def plan_forward(
    ctx: Context, kernel: str, x: TensorMeta, begin_norm_axis: int, inputs: int, **scalars: Any
) -> Callable[..., Any]:
    rows, length = matrix_shape(x, begin_norm_axis)

    def plan(width: int) -> Callable[..., Any]:
        code = Instance("row_norm.cu", x.dtype.name, width)
        return over_rows(code, kernel, rows, length, **scalars).making(ctx)

    return (
        vectorised(plan, x, length, streamed=tuple(range(inputs))) if rows else all_zeros(ctx, cp)
    )


def plan_gradient(
    ctx: Context,
    x: TensorMeta,
    scale: TensorMeta | None,
    bias: TensorMeta | None,
    begin_norm_axis: int,
    epsilon: float,
) -> Callable[..., Any]:
    """A function of x, y_grad, scale, and either mean and variance or None and inv_rms."""
    if x.size == 0:
        return all_zeros(ctx, cp)
    (rows, length), real = matrix_shape(x, begin_norm_axis), compute_dtype(x.dtype)
    wide, has_sums = {"scale_is_wide": is_wide(scale, x)}, any(ctx.outputs[1:])

    def plan(width: int) -> Callable[..., Any]:
        code = Instance("row_norm.cu", x.dtype.name, width)
        columns = band_columns(length // width, width * x.dtype.itemsize)
        across = ceil_div(length // width, columns)
        parts = parts_for(across, ceil_div(rows, THREADS // columns))
        sizes = {"parts": parts, "length": length}
        by_rows = over_rows(code, "gradient_rows", rows, length, **wide, epsilon=epsilon)
        by_columns = Launch(
            code, "sum_columns", across * parts, THREADS, **sizes, rows=rows, columns=columns
        )
        blocks = ceil_div(length, WARP)
        add_parts = Launch(
            code, "add_parts", blocks, THREADS, **sizes, **wide, bias_is_wide=is_wide(bias, x)
        )

        def run(x: Array, y_grad: Array, *saved: Array) -> Any:
            x_grad, *affine = map(new, ctx.outputs)
            normalisers = cp.empty(rows * _NORMALISER, real) if has_sums else None
            by_rows(x, y_grad, *saved, x_grad, normalisers)
            if has_sums:
                sums = cp.empty(parts * length * _PAIR, real)
                by_columns(x, y_grad, normalisers, sums)
                add_parts(sums, *[*affine, None][:2])
            return x_grad, *affine

        return run

    return vectorised(plan, x, length, streamed=(0, 1, 2))
