"""Runs a list of elementwise instructions over blocks that fit the first cache, as numexpr does.

No new chain or shape compiles anything. A register is the address of a block: in an array where
that has the block's elements in a row, and otherwise in a task's scratch memory.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..jit import inlined
from ..loops import share
from ..pool import Tasks
from .opcodes import call_opcode
from .pointers import Addresses, Table, copy_bytes, divide, pointer

LINE = 64
"""Bytes in a cache line. A block in scratch memory has one to spare, and starts on one."""
INSTRUCTION_WORDS = 8
"""The opcode, the result's register, and a register and a mask for each of three operands."""


@intrinsic
def _repeated(_: Any, source: Any, itemsize: Any) -> Any:
    """Eight bytes that repeat the element at an address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        result = cgutils.alloca_once(builder, word)
        for size in (1, 2, 4, 8):
            with builder.if_then(builder.icmp_signed("==", arguments[1], word(size))):
                item = builder.load(pointer(builder, arguments[0], ir.IntType(8 * size)), align=1)
                ones = sum(1 << bit for bit in range(0, 64, 8 * size))
                builder.store(builder.mul(builder.zext(item, word), word(ones)), result)
        return builder.load(result)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _fill_line(_: Any, target: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = ir.VectorType(arguments[1].type, LINE // 8)(ir.Undefined)
        for k in range(LINE // 8):
            line = builder.insert_element(line, arguments[1], cgutils.int32_t(k))
        builder.store(line, pointer(builder, arguments[0], line.type), align=1)

    return types.none(types.int64, types.int64), emit


@inlined
def _expand(target: int, source: int, width: int, repeated: int, rows: Table) -> None:
    """Lay rows of `width` bytes end to end. Each is copied, or repeats an element of that size."""
    for offset in rows:
        if repeated:
            word, at = _repeated(source + offset, repeated), 0
            while at < width:
                _fill_line(target + at, word)
                at += LINE
        else:
            copy_bytes(target, source + offset, width)
        target += width


@Tasks.for_dtypes("uint8")
def interpret(
    task: int,
    tasks: int,
    blocks: int,
    count: int,
    short: int,
    axes: Table,
    homes: Table,
    expansions: Table,
    rows: Table,
    code: Table,
    arrays: Addresses,
) -> None:
    """The first registers belong to the arrays, of which the last is the result.

    Args:
        count: Elements in a block.
        short: The result's bytes if it is less than a vector, and so is made in scratch memory.
        axes: For each axis of the grid of blocks: how many there are, the step between them, the
            last one's start, and each array's stride in bytes.
        homes: Each register's offset in scratch memory, and then that memory's size.
        expansions: For each array that is laid out in scratch memory: its number, `_expand`'s two
            sizes, and its range in `rows`.
    """
    operands, size = arrays.size, homes[homes.size - 1]
    memory = np.empty((size + LINE) // 8 + homes.size + 2 * operands, np.int64)
    starts, expanded = memory[:operands], memory[operands : 2 * operands]
    registers = memory[2 * operands : 2 * operands + homes.size]
    scratch = (np.int64(memory.ctypes.data) + 8 * memory.size - size) & -LINE
    for k in range(homes.size):
        registers[k] = scratch + homes[k]
    for k in range(operands):
        expanded[k] = 0

    first, last = share(blocks, task, tasks)
    for block in range(first, last):
        for k in range(operands):
            starts[k] = arrays[k]
        for at in range(0, axes.size, 3 + operands):
            block, position = divide(block, axes[at])
            position = min(position * axes[at + 1], axes[at + 2])
            for k in range(operands):
                starts[k] += position * axes[at + 3 + k]
        for k in range(operands):
            if homes[k] == homes[k + 1]:
                registers[k] = starts[k]
        for at in range(0, expansions.size, 5):
            k, width, repeated = expansions[at], expansions[at + 1], expansions[at + 2]
            if expanded[k] != starts[k]:  # a bias is the same in every block
                expanded[k] = starts[k]
                own = rows[expansions[at + 3] : expansions[at + 4]]
                _expand(registers[k], starts[k], width, repeated, own)
        for at in range(0, code.size, INSTRUCTION_WORDS):
            out, x = registers[code[at + 1]], registers[code[at + 2]]
            y, z = registers[code[at + 4]], registers[code[at + 6]]
            call_opcode(code[at], (count, out, x, code[at + 3], y, code[at + 5], z, code[at + 7]))
    if short:
        copy_bytes(arrays[operands - 1], registers[operands - 1], short)
    memory[0] = 0  # or Numba would free it after its last use by name
