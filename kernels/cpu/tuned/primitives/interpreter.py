"""Runs a list of elementwise instructions over blocks that fit L1, as numexpr does.

A register is the address of a block: in an array where that has the block's elements in a row,
and otherwise in a task's scratch memory.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..runtime.jit import inlined
from ..runtime.memory import CACHE_LINE
from ..runtime.pointers import Addresses, Table, copy_bytes, divide, pointer
from ..runtime.thread_pool import Tasks
from ..vector.codegen import emit_shuffle
from ..vector.loops import split_range
from .opcodes import execute

"""Bytes in a cache line. A block in scratch memory has one to spare, and starts on one."""
_REPEATED_BYTES = 32


@intrinsic
def _repeat_rows(_: Any, target: Any, source: Any, width: Any, itemsize: Any, rows: Any) -> Any:
    """Fill `width` bytes with the element at each offset. Each row's excess is written over."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source, width, itemsize, rows = arguments
        rows, word = context.make_array(signature.args[-1])(context, builder, rows), width.type
        for size in (1, 2, 4, 8):
            item, lanes = ir.IntType(8 * size), _REPEATED_BYTES // size
            with (
                builder.if_then(builder.icmp_signed("==", itemsize, word(size))),
                cgutils.for_range(builder, rows.nitems) as row,
            ):
                at = builder.add(source, builder.load(builder.gep(rows.data, [row.index])))
                one = builder.load(pointer(builder, at, ir.VectorType(item, 1)), align=1)
                many = emit_shuffle(builder, one, one, [0] * lanes)
                start = builder.add(target, builder.mul(row.index, width))
                builder.store(many, pointer(builder, start, many.type), align=1)
                step = word(_REPEATED_BYTES)
                with cgutils.for_range_slice(builder, step, width, step) as (offset, _):
                    at = builder.add(start, offset)
                    builder.store(many, pointer(builder, at, many.type), align=1)

    return types.none(*[types.int64] * 4, rows), emit


@inlined
def _offset(block: int, axes: Table, operands: int, array: int) -> int:
    offset = at = 0
    while at < axes.size:
        block, position = divide(block, axes[at])
        offset += min(position * axes[at + 1], axes[at + 2]) * axes[at + 3 + array]
        at += 3 + operands
    return offset


@Tasks.for_dtypes("uint8")
def interpret(
    task: int,
    tasks: int,
    blocks: int,
    count: int,
    words: int,
    short: int,
    axes: Table,
    scratch_offsets: Table,
    expansions: Table,
    rows: Table,
    code: Table,
    arrays: Addresses,
) -> None:
    """The first registers belong to the arrays, of which the last is the result.

    Args:
        count: Elements in a block.
        words: The length of each instruction in `code`.
        short: The result's bytes if it is less than a vector, and so is made in scratch memory.
        axes: For each axis of the grid of blocks: how many there are, the step between them, the
            last one's start, and each array's stride in bytes.
        scratch_offsets: Each register's offset in scratch memory, and then that memory's size.
        expansions: For each array that is laid out in scratch memory: its number, a row's bytes,
            an element's bytes if the row only repeats one, and its range in `rows`.
        rows: Offsets in bytes from a block's start.
    """
    operands, size = arrays.size, scratch_offsets[scratch_offsets.size - 1]
    memory = np.empty((size + CACHE_LINE) // 8 + scratch_offsets.size + 2 * operands, np.int64)
    starts, expanded = memory[:operands], memory[operands : 2 * operands]
    registers = memory[2 * operands : 2 * operands + scratch_offsets.size]
    scratch = (np.int64(memory.ctypes.data) + 8 * memory.size - size) & -CACHE_LINE
    for k in range(scratch_offsets.size):
        registers[k] = scratch + scratch_offsets[k]
    for k in range(operands):
        expanded[k] = 0

    first, last = split_range(blocks, task, tasks)
    plain_steps = 0  # those left along the first axis before its last block, which may overlap
    for block in range(first, last):
        if plain_steps <= 0:
            plain_steps = axes[0] - divide(block, axes[0])[1] - 1
            for k in range(operands):
                starts[k] = arrays[k] + _offset(block, axes, operands, k) - axes[1] * axes[3 + k]
        plain_steps -= 1
        for k in range(operands):
            starts[k] += axes[1] * axes[3 + k]
            if scratch_offsets[k] == scratch_offsets[k + 1]:
                registers[k] = starts[k]
        for at in range(0, expansions.size, 5):
            k, width, repeated = expansions[at], expansions[at + 1], expansions[at + 2]
            if expanded[k] != starts[k]:  # a bias is the same in every block
                expanded[k] = starts[k]
                own = rows[expansions[at + 3] : expansions[at + 4]]
                if repeated:
                    _repeat_rows(registers[k], starts[k], width, repeated, own)
                else:
                    for row in range(own.size):
                        copy_bytes(registers[k] + row * width, starts[k] + own[row], width)
        at = 0
        while at < code.size:
            execute(count, registers, code, at)
            at += words
    if short:
        copy_bytes(arrays[operands - 1], registers[operands - 1], short)
    memory[0] = 0  # keeps it alive: Numba does not see the uses through raw addresses
