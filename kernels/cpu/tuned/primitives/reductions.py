"""reduce_sum, reduce_mean and reduce_max.

One pass reduces the middle axis of [outer, length, inner]. Further axes, and the parts of an axis
that was cut over the threads, are left in float64 for another pass. Sums are in float64 throughout.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from placeops.kernels.common import ceil_div
from placeops.kernels.composite.array_primitives import run_primitive
from placeops.registry import Array, Context, DType, Shape, Staged, TensorMeta

from ...threads import task_count
from ..jit import In, Out, Sums, inlined
from ..loops import AHEAD, BLOCK, share
from ..memory import filling
from ..pool import Tasks
from ..simd import (
    LANES,
    Vector,
    _fold,
    keep,
    load,
    prefetch,
    store,
    total,
    where,
    widen,
    write,
    zeros,
)
from .chain import Node
from .elementwise import stage_chain
from .formulas import add, cast, maximum
from .lanes import narrow
from .pointers import divide

_FLOAT64 = np.dtype(np.float64)
_NO_SUMS = np.empty(0, _FLOAT64)
_TILE = 1024
"""Columns whose running results stay in the first cache."""
_ROWS_AT_ONCE = 8
_SHORTEST_PART = 64


@inlined
def _load_past(x: In, at: int) -> Vector:
    """A whole vector wherever the array allows, which is faster than a part of one."""
    return load(x, at, LANES) if at + LANES <= x.size else load(x, at, x.size - at)


@inlined
def _widened(x: Vector) -> Vector:
    return widen(x)


def _nan_or_larger(builder: Any, a: Any, b: Any) -> Any:
    larger = builder.select(builder.fcmp_ordered(">", a, b), a, b)
    return builder.select(builder.fcmp_ordered("ord", a, a), larger, a)


def _template(combine: Any, identity: float, lift: Any, fold: Any) -> Tasks:
    """`lift` takes a vector to the precision that `combine` needs. `fold` combines the lanes."""

    def named(part: Any) -> Any:
        """Compiled code is linked and cached by name, so each one's parts need their own."""
        part.__qualname__ = part.__name__ = f"{combine.__name__}_{part.__name__}"
        return part

    @inlined
    @named
    def first_lanes(x: In, at: int, count: int) -> Vector:
        return lift(where(keep(zeros(x) + 1, count) > 0, _load_past(x, at), identity))

    @inlined
    @named
    def along_row(x: In, at: int, stop: int) -> float:
        if stop - at <= LANES:
            return fold(first_lanes(x, at, stop - at))  # type: ignore[no-any-return]
        result = lift(load(x, at, LANES))
        at += LANES
        while at + 2 * LANES <= stop:  # in blocks, so that a long float64 sum has two levels
            even, odd = lift(load(x, at, LANES)), lift(load(x, at + LANES, LANES))
            at, end = at + 2 * LANES, min(at + 4 * BLOCK, stop)
            while at + 2 * LANES <= end:
                prefetch(x, at + 2 * AHEAD)
                prefetch(x, at + 2 * AHEAD + LANES)
                even = combine(even, lift(load(x, at, LANES)))
                odd = combine(odd, lift(load(x, at + LANES, LANES)))
                at += 2 * LANES
            result = combine(result, combine(even, odd))
        while at < stop:
            result = combine(result, first_lanes(x, at, min(stop - at, LANES)))
            at += LANES
        return fold(result)  # type: ignore[no-any-return]

    @inlined
    @named
    def down_columns(x: In, at: int, rows: int, width: int) -> Vector:
        result = lift(_load_past(x, at))
        for row in range(1, rows):
            result = combine(result, lift(_load_past(x, at + row * width)))
        return widen(result)

    @named
    def reduce(
        task: int,
        tasks: int,
        planes: int,
        plane: int,
        width: int,
        parts: int,
        divisor: float,
        x: In,
        out: Out,
        sums: Sums,
    ) -> None:
        """From planes in rows of `width`, the last perhaps short, to [planes, parts, width].

        The results go to `sums`, unless that is empty.
        """
        whole, rest = divide(plane, width)
        step = (whole + parts - 1) // parts
        if width == 1:
            first, last = share(planes * parts, task, tasks)
            index, part = divide(first, parts)
            for item in range(first, last):
                start = index * plane + part * step
                value = along_row(x, start, min(start + step, (index + 1) * plane))
                value = value if divisor == 1 else value / divisor
                if sums.size:
                    write(sums, item, value)
                else:
                    write(out, item, value)
                index, part = (index + 1, 0) if part + 1 == parts else (index, part + 1)
            return

        running, tiles = np.empty(_TILE), (width + _TILE - 1) // _TILE
        first, last = share(planes * parts * tiles, task, tasks)
        for item in range(first, last):
            line, tile = divide(item, tiles)
            index, part = divide(line, parts)
            left, bottom = tile * _TILE, min((part + 1) * step, whole)
            start, columns = index * plane + left, min(width - left, _TILE)
            for top in range(part * step, bottom, _ROWS_AT_ONCE):
                rows = min(bottom - top, _ROWS_AT_ONCE)
                for at in range(0, columns, LANES):
                    results = down_columns(x, start + top * width + at, rows, width)
                    if top > part * step:
                        results = combine(results, load(running, at, LANES))
                    if top + rows < bottom:
                        store(running, at, LANES, results)
                        continue
                    if bottom == whole and left + at < rest:
                        short = first_lanes(
                            x, start + whole * width + at, min(rest - left - at, LANES)
                        )
                        results = combine(results, widen(short))
                    results = results if divisor == 1 else results / divisor
                    target, count = line * width + left + at, min(columns - at, LANES)
                    if sums.size:
                        store(sums, target, count, results)
                    else:
                        store(out, target, count, narrow(results, zeros(out)))

    return Tasks(reduce)


_sum = _template(add, 0.0, _widened, total)
_max = _template(maximum, -math.inf, cast, _fold(_nan_or_larger))


class _Axis(NamedTuple):
    size: int
    is_reduced: bool


def _merged(axes: list[_Axis]) -> list[_Axis]:
    merged: list[_Axis] = []
    for size, is_reduced in (axis for axis in axes if axis.size != 1):
        if merged and merged[-1].is_reduced == is_reduced:
            size *= merged.pop().size
        merged.append(_Axis(size, is_reduced))
    return merged


def _one_pass(
    kernel: Tasks, axes: list[_Axis], dtype: DType, divisor: float
) -> tuple[Callable[..., None], list[_Axis]]:
    """`launch(x, out, sums)` for the longest reduced axis, and the axes of what it leaves."""
    k = max(range(len(axes)), key=lambda k: (axes[k].is_reduced, axes[k].size))
    planes, inner = (math.prod(axis.size for axis in each) for each in (axes[:k], axes[k + 1 :]))
    length = axes[k].size
    # A narrow matrix is read as wider rows, in which its columns repeat.
    repeats = LANES // math.gcd(inner, LANES) if 1 < inner < 4 * LANES else 1
    repeats = repeats if length >= _SHORTEST_PART * repeats else 1
    rows, width = length // repeats, inner * repeats
    tasks = task_count(planes * length * inner * dtype.itemsize + 64 * planes)
    lines = planes * ceil_div(width, _TILE)
    wanted = (
        1 if 2 * lines >= tasks else min(ceil_div(tasks, lines), ceil_div(rows, _SHORTEST_PART))
    )
    parts = ceil_div(rows, ceil_div(rows, wanted))
    left = _merged([*axes[:k], _Axis(parts * repeats, True), *axes[k + 1 :]])
    divisor = 1 if any(axis.is_reduced for axis in left) else divisor
    settings = planes, length * inner, width, parts, float(divisor)
    return kernel.bind(dtype, min(tasks, lines * parts), *settings), left


def _passes(
    kernel: Tasks, axes: list[_Axis], dtype: DType, out: TensorMeta, divisor: float
) -> Callable[[Array, Array], None]:
    launch, left = _one_pass(kernel, axes, dtype, divisor)
    size, no_out = math.prod(axis.size for axis in left), np.empty(0, dtype)
    if any(axis.is_reduced for axis in left):
        finish = _passes(kernel, left, _FLOAT64, out, divisor)
    elif dtype == out.dtype:
        return lambda x, out: launch(x, out, _NO_SUMS)
    else:
        finish = vars(stage_chain([TensorMeta(out.shape, _FLOAT64)], [Node("cast", (0,), out)]))[
            "into"
        ]

    def run(x: Array, out: Array) -> None:
        sums = np.empty(size)
        launch(x, no_out, sums)
        finish(sums, out)

    return run


def _reducer(
    kernel: Tasks, x: TensorMeta, axes: Shape, out: TensorMeta, divisor: float = 1
) -> Callable[[Array, Array], None]:
    if x.size == 0:
        return lambda _, out: out.fill(0 if kernel is _sum else -math.inf)
    merged = _merged([_Axis(size, k in axes) for k, size in enumerate(x.shape)])
    if x.size == out.size:
        merged.insert(0, _Axis(1, True))
    return _passes(kernel, merged, x.dtype, out, divisor)


@Staged
def reduce_sum(
    ctx: Context, x: TensorMeta, *, axes: Shape, keep_dims: bool
) -> Callable[..., Array]:
    return filling(ctx.outputs, _reducer(_sum, x, axes, ctx.outputs))


@Staged
def reduce_max(
    ctx: Context, x: TensorMeta, *, axes: Shape, keep_dims: bool
) -> Callable[..., Array]:
    return filling(ctx.outputs, _reducer(_max, x, axes, ctx.outputs))


@Staged
def reduce_mean(
    ctx: Context, x: TensorMeta, *, axes: Shape, keep_dims: bool
) -> Callable[..., Array]:
    launch = _reducer(_sum, x, axes, ctx.outputs, math.prod(x.shape[axis] for axis in axes))

    def without_overflow(x: Array, out: Array) -> None:
        """Only in float64 can the sum overflow where the mean does not."""
        launch(x, out)
        if not np.isfinite(out).all():
            out[...] = run_primitive("reduce_mean", ctx.outputs, x, axes=axes, keep_dims=keep_dims)

    return filling(ctx.outputs, without_overflow if x.dtype == _FLOAT64 else launch)
