"""Launches reduce.cu."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from placeops.kernels.common import Axis, broadcast_strides, ceil_div, coalesce
from placeops.registry import (
    DType,
    Shape,
    as_dtype,
    compute_dtype,
    is_complex,
    is_inexact,
    is_integral,
    real_dtype,
)

from ..offsets import MAX_RANK, offset_calculator
from ..schedule import VECTOR_BYTES, WARP, Buffer, Schedule, next_power_of_two
from ..sources import Source
from .fill import fill

_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 4
_LOADS_IN_FLIGHT = 4
_LOADS_TO_SPLIT = 16
"""A second launch pays only if each thread of the first still has this many loads."""
_CACHE_LINE = 128


class Reducer(NamedTuple):
    name: str
    """The name of its struct in reducers.cuh."""
    nbytes: int


def sum_reducer(dtype: DType) -> Reducer:
    if is_inexact(dtype):
        return Reducer("CompensatedSum", 3 * compute_dtype(dtype).itemsize)
    return Reducer("WrappingSum", dtype.itemsize)


def reduce_sum(
    schedule: Schedule, x: Buffer, out: Buffer, axes: Shape, *, mean: bool = False
) -> None:
    if x.size == 0:
        fill(schedule, out, 0)
        return
    if is_complex(x.dtype):  # the two parts are one more axis, which is kept
        x, out = (replace(z, shape=(*z.shape, 2), dtype=real_dtype(z.dtype)) for z in (x, out))
    _reduce(schedule, sum_reducer(x.dtype), x, out, axes, mean=mean)


def reduce_max(schedule: Schedule, x: Buffer, out: Buffer, axes: Shape) -> None:
    if x.size:
        _reduce(schedule, Reducer("Maximum", max(x.dtype.itemsize, 4)), x, out, axes)
    elif is_inexact(x.dtype):
        fill(schedule, out, -math.inf)
    else:
        fill(schedule, out, np.iinfo(x.dtype).min if is_integral(x.dtype) else False)


def argmax(schedule: Schedule, x: Buffer, out: Buffer, axis: int | None) -> None:
    if out.size:
        axes = tuple(range(x.ndim)) if axis is None else (axis,)
        _reduce(schedule, Reducer("ArgMax", 16), x, out, axes)


def _reduce(
    schedule: Schedule, reducer: Reducer, x: Buffer, out: Buffer, axes: Shape, *, mean: bool = False
) -> None:
    """Queue a reduction over `axes`: one launch, or two if the outputs are too few for the GPU."""
    kept, reduced, is_inner = _separate(x.shape, axes)
    terms, width = x.size // out.size, VECTOR_BYTES // x.dtype.itemsize
    innermost = reduced if is_inner else kept
    is_aligned = x.alignment >= VECTOR_BYTES and innermost[0].size % width == 0
    if not is_aligned and not (is_inner and len(reduced) == 1):
        width = 1
    innermost[0] = Axis(ceil_div(innermost[0].size, width), (width,))

    # A unit is what one thread accumulates for: an output, or a vector of them.
    units, loads = (out.size, ceil_div(terms, width)) if is_inner else (out.size // width, terms)
    full_grid = schedule.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    to_fill_gpu = ceil_div(full_grid * _THREADS, units)
    per_line = _CACHE_LINE // (width * x.dtype.itemsize)
    if is_inner:
        group, threads = _inner_block(loads, to_fill_gpu, per_line)
    else:
        group, threads = _outer_block(loads, to_fill_gpu, per_line, kept[0].size)
    tiles = ceil_div(units, threads // group)
    splits = max(1, min(full_grid // tiles, loads // (group * _LOADS_TO_SPLIT)))

    wide = compute_dtype(x.dtype) if is_inexact(x.dtype) else as_dtype("float32")
    factor = Fraction(1, terms if mean else 1)
    high = float(wide.type(float(factor)))
    shared = {"out": out, "outputs": out.size, "scale": [high, float(factor - Fraction(high))]}
    partials = schedule.scratch(out.size * splits * reducer.nbytes, "uint8") if splits > 1 else None
    source = Source.of(
        "primitives/reduce.cu",
        T=x.dtype,
        Out=out.dtype,
        Scale=wide,
        REDUCER=reducer.name,
        REDUCER_BYTES=reducer.nbytes,
        OPERANDS=1,
        MAX_RANK=MAX_RANK,
    )
    schedule.launch(
        source,
        ("reduce_inner" if is_inner else "reduce_outer") + ("_scalar" if width == 1 else ""),
        tiles * splits,
        threads,
        x=x,
        partials=partials,
        terms=terms,
        group=group,
        splits=splits,
        kept=offset_calculator(kept),
        reduced=offset_calculator(reduced),
        **shared,
    )
    if partials:
        blocks = ceil_div(out.size * WARP, _THREADS)
        schedule.launch(
            source, "reduce_partials", blocks, _THREADS, partials=partials, splits=splits, **shared
        )


def _separate(shape: Shape, axes: Shape) -> tuple[list[Axis], list[Axis], bool]:
    """Returns the kept axes, the reduced axes, and whether the innermost axis is reduced.

    Each axis has its stride in x.
    """
    out_shape = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    merged = coalesce(shape, broadcast_strides(shape, shape), broadcast_strides(out_shape, shape))
    kept = [Axis(size, (in_x,)) for size, (in_x, in_out) in merged if in_out]
    reduced = [Axis(size, (in_x,)) for size, (in_x, in_out) in merged if not in_out]
    return kept, reduced, merged[0].strides[1] == 0


def _inner_block(loads: int, to_fill_gpu: int, per_line: int) -> tuple[int, int]:
    """Returns the threads per output and per block, when the innermost axis is reduced.

    Merging the threads' results takes time, so a row gets few threads if it can.
    """
    wanted = max(per_line, to_fill_gpu, loads // _LOADS_TO_SPLIT)
    group = next_power_of_two(min(wanted, ceil_div(loads, _LOADS_IN_FLIGHT)), 1, _THREADS)
    return group, group if group > WARP else _THREADS


def _outer_block(loads: int, to_fill_gpu: int, per_line: int, length: int) -> tuple[int, int]:
    """Returns the threads per output and per block, when the innermost axis is kept.

    Rows of x that are shorter than a cache line are read several at a time.
    """
    columns = next_power_of_two(length, 1, WARP)
    wanted = max(per_line // columns, to_fill_gpu)
    group = next_power_of_two(
        min(wanted, ceil_div(loads, _LOADS_IN_FLIGHT)), 1, _THREADS // columns
    )
    return group, _THREADS if group == 1 else min(group * WARP, _THREADS)
