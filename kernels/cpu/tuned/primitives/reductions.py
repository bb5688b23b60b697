"""reduce_sum, reduce_mean and reduce_max.

One pass reduces the middle axis of [outer, length, inner]. Further axes, and the parts of an axis
that was cut over the threads, are left in float64 for another pass. Sums are in float64 throughout.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import intrinsic

from placeops.kernels.common import broadcast_strides, ceil_div
from placeops.kernels.composite.array_primitives import run_primitive
from placeops.registry import Array, Context, DType, Shape, Staged, StagedCall, TensorMeta

from ..runtime.jit import In, Out, Sums, helper, inlined, prefixed
from ..runtime.memory import with_output
from ..runtime.pointers import divide
from ..runtime.thread_pool import Tasks
from ..vector.codegen import lane_reduction
from ..vector.loops import BLOCK, split_range
from ..vector.simd import (
    LANES,
    Vector,
    load,
    mask_tail,
    narrow,
    read,
    store,
    where,
    widen,
    write,
    zeros,
)
from .chain import Node
from .elementwise import bind_chain
from .formulas import add, cast, maximum
from .task_counts import stream_tasks
from .views import packer, with_any_strides

_FLOAT64 = np.dtype(np.float64)
_NO_SUMS = np.empty(0, _FLOAT64)
_TILE = 1024
"""Columns whose running results stay in L1."""
_ROWS_AT_ONCE = 8
_SHORTEST_PART = 64
_SMALL_PLANE = LANES // 2
"""So few elements are combined sooner one by one."""


@inlined
def _load_past(x: In, at: int) -> Vector:
    """A whole vector wherever the array allows, which is faster than a part of one."""
    return load(x, at, LANES) if at + LANES <= x.size else _load_end(x, at)


@helper
def _load_end(x: In, at: int) -> Vector:
    return load(x, at, x.size - at)


@inlined
def _widened(x: Vector) -> Vector:
    return widen(x)


def _nan_or_larger(builder: Any, a: Any, b: Any) -> Any:
    larger = builder.select(builder.fcmp_ordered(">", a, b), a, b)
    return builder.select(builder.fcmp_ordered("ord", a, a), larger, a)


def _plus(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b)


def _reduce_kernel(combine: Any, emit: Callable[..., Any], identity: float, lift: Any) -> Tasks:
    """`emit` is `combine` in LLVM's terms. `lift` takes a vector to the precision that it needs."""
    fold = lane_reduction(emit)

    @intrinsic
    def combine_two(_: Any, a: Any, b: Any) -> Any:
        return a(a, a), lambda context, builder, signature, arguments: emit(builder, *arguments)

    named = prefixed(combine.__name__)

    @inlined
    @named
    def first_lanes(x: In, at: int, count: int) -> Vector:
        return lift(where(mask_tail(zeros(x) + 1, count) > 0, _load_past(x, at), identity))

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
        if rows == _ROWS_AT_ONCE and at + rows * width + LANES <= x.size:  # so that it unrolls
            for row in range(1, _ROWS_AT_ONCE):
                result = combine(result, lift(load(x, at + row * width, LANES)))
        else:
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
        if plane <= _SMALL_PLANE and not sums.size:
            first, last = split_range(planes, task, tasks)
            for index in range(first, last):
                for column in range(width):
                    at, end = index * plane + column, (index + 1) * plane
                    value = np.float64(read(x, at))
                    while at + width < end:
                        at += width
                        value = combine_two(value, np.float64(read(x, at)))
                    write(out, index * width + column, value if divisor == 1 else value / divisor)
            return

        whole, rest = divide(plane, width)
        step = (whole + parts - 1) // parts
        if width == 1:
            first, last = split_range(planes * parts, task, tasks)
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
        first, last = split_range(planes * parts * tiles, task, tasks)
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


_sum = _reduce_kernel(add, _plus, 0.0, _widened)
_max = _reduce_kernel(maximum, _nan_or_larger, -math.inf, cast)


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
    tasks = stream_tasks(planes * length * inner * dtype.itemsize + 64 * planes)
    lines = planes * ceil_div(width, _TILE)
    is_even = lines % tasks == 0 or lines >= 4 * tasks
    wanted = 1 if is_even else min(tasks // math.gcd(tasks, lines), ceil_div(rows, _SHORTEST_PART))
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
        cast = Node("cast", (0,), out.dtype.name)
        finish = bind_chain(out, [TensorMeta(out.shape, _FLOAT64)], (cast,))

    def run(x: Array, out: Array) -> None:
        sums = np.empty(size)
        launch(x, no_out, sums)
        finish(sums, out)

    return run


def _reducer(
    kernel: Tasks, x: TensorMeta, axes: Shape, out: TensorMeta, divisor: float
) -> StagedCall:
    if x.size == 0:
        identity = 0 if kernel is _sum else -math.inf
        return with_output(out, lambda _, out: out.fill(identity), is_recordable=False)
    merged = _merged([_Axis(size, k in axes) for k, size in enumerate(x.shape)])
    if x.size == out.size:
        merged.insert(0, _Axis(1, True))
    launch = _passes(kernel, merged, x.dtype, out, divisor)

    def without_overflow(x: Array, result: Array) -> None:
        """Only in float64 can the sum overflow where the mean does not."""
        launch(x, result)
        if not np.isfinite(result).all():
            result[...] = run_primitive("reduce_mean", out, x, axes=axes, keep_dims=False)

    if divisor != 1 and x.dtype == _FLOAT64:
        return with_output(out, without_overflow, is_recordable=False)
    return with_output(out, launch, is_recordable=True)


def _stage(
    kernel: Tasks, x: TensorMeta, axes: Shape, out: TensorMeta, divisor: float = 1
) -> StagedCall:
    packed = _reducer(kernel, x, axes, out, divisor)

    def stage_view(strides: Shape) -> Callable[..., Array]:
        """A transposed array is reduced as it lies, if that keeps the order of the other axes."""
        order = sorted(range(x.ndim), key=lambda axis: -strides[axis])
        stored = TensorMeta(tuple(x.shape[axis] for axis in order), x.dtype)
        kept = [axis for axis in order if axis not in axes and x.shape[axis] > 1]
        is_dense = broadcast_strides(stored.shape, stored.shape) == tuple(strides[k] for k in order)
        if is_dense and kept == sorted(kept):
            run = _reducer(kernel, stored, tuple(map(order.index, axes)), out, divisor).run
            return lambda view: run(view.transpose(order))
        pack = packer(x, strides)
        return lambda view: packed.run(pack(view))

    return with_any_strides(packed, stage_view)


@Staged
def reduce_sum(ctx: Context, x: TensorMeta, *, axes: Shape, keep_dims: bool) -> StagedCall:
    return _stage(_sum, x, axes, ctx.outputs)


@Staged
def reduce_max(ctx: Context, x: TensorMeta, *, axes: Shape, keep_dims: bool) -> StagedCall:
    return _stage(_max, x, axes, ctx.outputs)


@Staged
def reduce_mean(ctx: Context, x: TensorMeta, *, axes: Shape, keep_dims: bool) -> StagedCall:
    return _stage(_sum, x, axes, ctx.outputs, math.prod(x.shape[axis] for axis in axes))
