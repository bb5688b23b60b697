from collections.abc import Callable
from typing import Any

import cupy as cp

from placeops.kernels.common import all_zeros, ceil_div
from placeops.registry import Array, Context, TensorMeta, compute_dtype

from .launch import WARP, Launch, new, power_of_two, staged_on_device, vectorised
from .sources import Instance
from .walks import FEWEST_LOADS, MOST_LOADS, THREADS, band_columns, is_wide, parts_for, threads_for

_SUMMARY, _NORMALISER, _TERMS, _LINE = 4, 3, 3, 5
"""The number of Reals in each struct of that name."""


class _Geometry:
    def __init__(self, x: TensorMeta, groups: int, data_layout: str) -> None:
        self.samples, self.channels = x.shape[0], x.shape[1 if data_layout == "NCHW" else -1]
        self.positions = x.size // (self.samples * self.channels)
        self.groups, self.size, self.units = groups, self.channels // groups, self.samples * groups
        self.length = self.size * self.positions
        self.channels_last = data_layout == "NHWC" and self.positions > 1
        self.contiguous = self.channels if self.channels_last else self.positions
        self.itemsize = x.dtype.itemsize

    def scalars(self, *names: str) -> dict[str, int]:
        return {name: getattr(self, name) for name in names}

    def bands(self, width: int) -> tuple[int, dict[str, int]]:
        """The number of pieces with channels last, and the scalars that define a `Band`."""
        columns = band_columns(self.channels // width, width * self.itemsize)
        whole = self.samples * ceil_div(self.channels // width, columns)
        parts = parts_for(whole, ceil_div(self.positions, THREADS // columns))
        sizes = self.scalars("samples", "positions", "channels")
        return whole * parts, sizes | {"parts": parts, "columns": columns}

    def stretches(self, width: int) -> tuple[int, int, dict[str, int]]:
        """The number of pieces and of threads with channels first, and the scalars."""
        threads = threads_for(ceil_div(self.length // width, FEWEST_LOADS))
        parts = parts_for(self.units, ceil_div(self.length // width, threads))
        sizes = self.scalars("units", "groups", "size", "positions")
        return self.units * parts, threads, sizes | {"parts": parts}


@staged_on_device
def group_norm(
    ctx: Context,
    x: TensorMeta,
    scale: TensorMeta | None,
    bias: TensorMeta | None,
    *,
    groups: int,
    epsilon: float,
    data_layout: str,
) -> Callable[..., Any]:
    if x.size == 0:
        return all_zeros(ctx, cp)
    shape, real, dtype = _Geometry(x, groups, data_layout), compute_dtype(x.dtype), x.dtype.name
    affine = {"scale_is_wide": is_wide(scale, x), "bias_is_wide": is_wide(bias, x)}

    def one_launch(code: Instance, threads: int) -> Callable[..., Any]:
        sizes = shape.scalars("units", "groups", "size", "positions")
        whole = Launch(code, "whole_runs", shape.units, threads, **affine, **sizes, epsilon=epsilon)
        return whole.making(ctx)

    def plan(width: int) -> Callable[..., Any]:
        code = Instance("group_norm.cu", dtype, width)
        if shape.channels_last:
            pieces, walk = shape.bands(width)
            slots = shape.size * walk["parts"]
            summarise = Launch(
                code, "summarise_bands", pieces, THREADS, **walk, length=shape.length
            )
            apply = Launch(code, "apply_bands", pieces, THREADS, **affine, **walk, size=shape.size)
        else:
            threads = power_of_two(ceil_div(shape.length // width, FEWEST_LOADS), WARP, 2 * THREADS)
            if shape.length // width <= threads * MOST_LOADS:
                return one_launch(code, threads)
            pieces, threads, walk = shape.stretches(width)
            slots, sizes = walk["parts"], shape.scalars("units", "length")
            summarise = Launch(code, "summarise_runs", pieces, threads, parts=slots, **sizes)
            apply = Launch(code, "apply_runs", pieces, threads, **affine, **walk)
        units = shape.units
        settle = Launch(
            code,
            "settle_groups",
            units,
            threads_for(slots),
            units=units,
            slots=slots,
            epsilon=epsilon,
        )

        def run(x: Array, scale: Array, bias: Array) -> Any:
            y, mean, variance = map(new, ctx.outputs)
            summaries = cp.empty(units * slots * _SUMMARY, real)
            normalisers = cp.empty(units * _NORMALISER, real)
            summarise(x, summaries)
            settle(summaries, normalisers, mean, variance)
            if y is not None:
                apply(x, scale, bias, normalisers, y)
            return y, mean, variance

        return run

    return vectorised(plan, x, shape.contiguous, streamed=(0,))


@staged_on_device
def group_norm_grad(
    ctx: Context,
    x: TensorMeta,
    scale: TensorMeta | None,
    bias: TensorMeta | None,
    *_: TensorMeta,
    groups: int,
    epsilon: float,
    data_layout: str,
) -> Callable[..., Any]:
    if x.size == 0:
        return all_zeros(ctx, cp)
    shape, real, dtype = _Geometry(x, groups, data_layout), compute_dtype(x.dtype), x.dtype.name
    wide, bias_is_wide = {"scale_is_wide": is_wide(scale, x)}, is_wide(bias, x)
    runs = shape.samples * shape.channels

    def plan(width: int) -> Callable[..., Any]:
        code = Instance("group_norm_grad.cu", dtype, width)
        common = {"size": shape.size, "epsilon": epsilon}
        if shape.channels_last:
            pieces, walk = shape.bands(width)
            parts = walk["parts"]
            add_up = Launch(code, "sum_bands", pieces, THREADS, **walk, **common)
            apply = Launch(code, "apply_bands", pieces, THREADS, **wide, **walk, size=shape.size)
        else:
            vectors = shape.positions // width
            team = power_of_two(ceil_div(vectors, FEWEST_LOADS), 1, WARP)
            parts = parts_for(runs * team // THREADS, ceil_div(vectors, team))
            sizes = {"runs": runs, "parts": parts, "positions": shape.positions, "team_size": team}
            blocks = ceil_div(runs * parts * team, THREADS)
            add_up = Launch(code, "sum_runs", blocks, THREADS, **sizes, **common)
            pieces, threads, walk = shape.stretches(width)
            apply = Launch(code, "apply_runs", pieces, threads, **wide, **walk)
        sizes = shape.scalars("units", "groups", "positions") | {"parts": parts}
        fit = Launch(
            code,
            "fit_lines",
            shape.units,
            threads_for(shape.size * parts),
            **wide,
            **sizes,
            **common,
        )
        sizes = shape.scalars("samples", "channels", "size") | {"parts": parts}
        threads = threads_for(shape.samples * parts)
        sum_affine = Launch(
            code, "sum_affine", shape.channels, threads, **wide, bias_is_wide=bias_is_wide, **sizes
        )

        def run(
            x: Array, scale: Array, bias: Array, mean: Array, variance: Array, y_grad: Array
        ) -> Any:
            x_grad, scale_grad, bias_grad = map(new, ctx.outputs)
            sums, lines = cp.empty(runs * parts * _TERMS, real), cp.empty(shape.units * _LINE, real)
            add_up(x, y_grad, mean, variance, sums)
            fit(sums, scale, mean, variance, lines)
            if x_grad is not None:
                apply(x, y_grad, scale, lines, x_grad)
            if scale_grad is not None or bias_grad is not None:
                sum_affine(sums, lines, scale_grad, bias_grad)
            return x_grad, scale_grad, bias_grad

        return run

    return vectorised(plan, x, shape.contiguous, streamed=(0, 5))
