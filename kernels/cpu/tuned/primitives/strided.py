"""transpose: contiguous copies of strided views.

Where the innermost axis changes, matrices are transposed in blocks that fit L1, and
in tiles that fit registers. Otherwise a generated loop copies rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from placeops.kernels.common import broadcast_strides, ceil_div, coalesce
from placeops.kernels.loops.calls import copy_nest, dense
from placeops.kernels.loops.ir import View
from placeops.registry import Context, Shape, Staged, StagedCall, TensorMeta

from ..runtime.jit import In, Out
from ..runtime.memory import with_output
from ..runtime.pointers import Table, divide, offsets_of
from ..runtime.thread_pool import Tasks
from ..vector.codegen import element_pointer, emit_shuffle
from ..vector.loops import split_range
from .launching import writer
from .task_counts import stream_tasks

_TILE = 8
_SIDE = 64
"""The side of a square cache block. A narrow matrix has longer blocks, of as many elements."""


def _tile_intrinsic(move: Callable[..., None]) -> Any:
    """An intrinsic of (x, at, stride, out, at, stride), from `move(builder, load, store)`.

    `load(k, n)` gives n elements from row k of x, and `store(k, vector)` writes to row k of out.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def row(side: int, k: int, count: int) -> Any:
            array, at, stride = arguments[side : side + 3]
            at = builder.add(at, builder.mul(stride, stride.type(k)))
            address = element_pointer(context, builder, signature.args[side], array, at)
            return builder.bitcast(address, ir.VectorType(address.type.pointee, count).as_pointer())

        move(
            builder,
            lambda k, count: builder.load(row(0, k, count), align=1),
            lambda k, vector: builder.store(vector, row(3, k, vector.type.count), align=1),
        )

    def typed(_: Any, x: Any, x_at: Any, x_step: Any, out: Any, at: Any, step: Any) -> Any:
        return types.none(x, types.int64, types.int64, out, types.int64, types.int64), emit

    return intrinsic(typed)


@_tile_intrinsic
def _tile(builder: Any, load: Any, store: Any) -> None:
    """8 by 8. Halves are paired as they are loaded, which leaves two rounds of shuffles."""
    for half in (0, 1):
        pair = [*range(4 * half, 4 * half + 4), *range(8 + 4 * half, 12 + 4 * half)]
        rows = [emit_shuffle(builder, load(k, 8), load(k + 4, 8), pair) for k in range(4)]
        for _ in range(2):
            rows = [
                emit_shuffle(
                    builder, rows[k], rows[k + 2], (n + lane for n in (0, 8, 1, 9, 4, 12, 5, 13))
                )
                for k in (0, 1)
                for lane in (0, 2)
            ]
        for k, column in enumerate(rows):
            store(4 * half + k, column)


def _interleaver(rows: int) -> Any:
    """A tile of up to 4 rows, whose transpose is contiguous, as for an image to NHWC."""

    def move(builder: Any, load: Any, store: Any) -> None:
        parts = [load(min(k, rows - 1), _TILE) for k in range(4)]
        low, high = (
            emit_shuffle(builder, parts[k], parts[k + 1], range(2 * _TILE)) for k in (0, 2)
        )
        order = (k % rows * _TILE + k // rows for k in range(rows * _TILE))
        store(0, emit_shuffle(builder, low, high, order))

    return _tile_intrinsic(move)


def _deinterleaver(columns: int) -> Any:
    def move(builder: Any, load: Any, store: Any) -> None:
        whole = load(0, columns * _TILE)
        for k in range(columns):
            store(k, emit_shuffle(builder, whole, whole, range(k, columns * _TILE, columns)))

    return _tile_intrinsic(move)


_interleave_2, _interleave_3, _interleave_4 = map(_interleaver, (2, 3, 4))
_deinterleave_2, _deinterleave_3, _deinterleave_4 = map(_deinterleaver, (2, 3, 4))


@Tasks.for_dtypes("int8", "int16", "int32", "int64")
def _transpose(
    task: int, tasks: int, blocks: int, matrix: Table, batch: Table, x: In, out: Out
) -> None:
    """out[c * pitch + r] = x[r * stride + c] in each matrix. The last tiles overlap the others."""
    rows, columns, stride, pitch = matrix[0], matrix[1], matrix[2], matrix[3]
    height, width, down, across = matrix[4], matrix[5], matrix[6], matrix[7]
    first, last = split_range(blocks, task, tasks)
    for block in range(first, last):
        rest, top = divide(block, down)
        rest, left = divide(rest, across)
        source, target = offsets_of(rest, batch)
        top, left = top * height, left * width
        bottom, right = min(top + height, rows), min(left + width, columns)
        if rows >= _TILE and columns >= _TILE:
            for c in range(left, right, _TILE):
                c = min(c, columns - _TILE)
                for r in range(top, bottom, _TILE):
                    r = min(r, rows - _TILE)
                    _tile(x, source + r * stride + c, stride, out, target + c * pitch + r, pitch)
        elif rows == pitch <= 4 and columns >= _TILE:
            for c in range(left, right, _TILE):
                c = min(c, columns - _TILE)
                if rows == 2:
                    _interleave_2(x, source + c, stride, out, target + c * pitch, 0)
                elif rows == 3:
                    _interleave_3(x, source + c, stride, out, target + c * pitch, 0)
                else:
                    _interleave_4(x, source + c, stride, out, target + c * pitch, 0)
        elif columns == stride and 2 <= columns <= 4 and rows >= _TILE:
            for r in range(top, bottom, _TILE):
                r = min(r, rows - _TILE)
                if columns == 2:
                    _deinterleave_2(x, source + r * stride, 0, out, target + r, pitch)
                elif columns == 3:
                    _deinterleave_3(x, source + r * stride, 0, out, target + r, pitch)
                else:
                    _deinterleave_4(x, source + r * stride, 0, out, target + r, pitch)
        else:  # one by one, with the longer side innermost
            lines, length = (right - left, 1, pitch), (bottom - top, stride, 1)
            if rows < columns:
                lines, length = length, lines
            for line in range(lines[0]):
                read = source + top * stride + left + line * lines[1]
                written = target + left * pitch + top + line * lines[2]
                for k in range(length[0]):
                    out[np.uint64(written + k * length[2])] = x[np.uint64(read + k * length[1])]


def copy_view(out: TensorMeta, strides: Sequence[int]) -> StagedCall:
    """Copies the view with these strides."""
    if out.size == 0:
        return with_output(out, lambda *_: None, is_recordable=True)
    axes = coalesce(out.shape, strides, broadcast_strides(out.shape, out.shape))
    rows, *batch = axes
    columns = next((axis for axis in batch if axis.strides[0] == 1), None)
    if columns is None or rows.strides[0] == 1 or out.dtype.itemsize > 8:  # tiles hold integers
        source, target = View(0, 0, tuple(strides)), dense(1, out.shape)
        nest = copy_nest(out.shape, source, out.dtype, target, out.dtype)
        return with_output(out, writer(nest, 2), is_recordable=True)
    batch.remove(columns)
    height, width = (_SIDE * max(_SIDE // axis.size, 1) for axis in (columns, rows))
    counts = ceil_div(rows.size, height), ceil_div(columns.size, width)
    matrix = rows.size, columns.size, rows.strides[0], columns.strides[1], height, width, *counts
    blocks = math.prod(counts) * math.prod(axis.size for axis in batch)
    tasks = min(stream_tasks(3 * out.size * out.dtype.itemsize), blocks)
    tables = (np.array(each, np.int64) for each in (matrix, [(n, *steps) for n, steps in batch]))
    launch = _transpose.bind(np.dtype(f"i{out.dtype.itemsize}"), tasks, blocks, *tables)
    return with_output(out, launch, is_recordable=True)


def stage_transpose(x: TensorMeta, perm: Shape) -> StagedCall:
    """Transposes a contiguous array. `perm` has no negative axis."""
    strides = broadcast_strides(x.shape, x.shape)
    out = TensorMeta(tuple(x.shape[axis] for axis in perm), x.dtype)
    return copy_view(out, [strides[axis] for axis in perm])


@Staged
def transpose(ctx: Context, x: TensorMeta, *, perm: Shape) -> StagedCall:
    return stage_transpose(x, perm)
