"""The innermost loop of every product: a tile of ROWS by PANEL sums, held in registers.

For each term it loads a row of a packed panel of B, and broadcasts one element from each row of A.
A is read where it lies, as runs of consecutive terms, so a convolution needs no patch matrix.
"""

import itertools
import math
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...runtime.internals import cpu_features
from ...runtime.jit import In, inlined
from ...runtime.pointers import Table
from ...vector.codegen import (
    element_pointer,
    emit_call,
    emit_max,
    emit_min,
    emit_splat,
    float_instruction,
)
from ...vector.simd import LANES

ROWS = 6
PANEL = LANES * (4 if "+avx512f" in cpu_features() else 1)
"""The sums then fill three quarters of the registers, with AVX-512, AVX2 and NEON alike."""

Epilogue: TypeAlias = Any
"""(bias, addend, low, high, out): out = clamp(sums + bias + addend). An empty array is absent."""

_I32, _I64, _VECTOR = ir.IntType(32), ir.IntType(64), ir.VectorType(ir.FloatType(), LANES)
_add, _multiply = float_instruction("fadd"), float_instruction("fmul")
_L1, _L2 = 3, 2
_VECTORS_AHEAD = 48
"""In B. The first tile of a panel may find it in main memory."""


class _Operands(NamedTuple):
    """LLVM's values for the arguments of `multiply_tile`, with a pointer for each array."""

    height: Any
    width: Any
    a: Any
    rows: Any
    runs: Any
    run_count: Any
    length: Any
    panel: Any
    ahead: Any
    step: Any
    pitch: Any
    has_bias: Any
    has_addend: Any
    bias: Any
    addend: Any
    low: Any
    high: Any
    out: Any


class _Tile:
    """Emits the code for a tile of one size. Its last row and last vector may be partly unused."""

    def __init__(self, builder: Any, height: int, vectors: int, operands: _Operands) -> None:
        self.builder, self.height, self.vectors, self.operands = builder, height, vectors, operands
        cells = itertools.product(range(height), range(vectors))
        self.sums = {cell: cgutils.alloca_once(builder, _VECTOR, zfill=True) for cell in cells}
        # An unused row repeats the one before it, in the output as in A.
        lines = [*map(_I64, range(height - 1)), builder.sub(operands.height, _I64(1))]
        self.offsets = [builder.mul(line, operands.pitch) for line in lines]
        count = builder.trunc(builder.sub(operands.width, _I64((vectors - 1) * LANES)), _I32)
        lanes = ir.VectorType(_I32, LANES)(list(range(LANES)))
        self.mask = builder.icmp_signed("<", lanes, emit_splat(builder, count))
        self.is_whole = builder.icmp_signed("==", count, _I32(LANES))

    def address(self, base: Any, vector: int, offset: Any = None) -> Any:
        start = base if offset is None else self.builder.gep(base, [offset])
        start = self.builder.gep(start, [_I64(vector * LANES)])
        return self.builder.bitcast(start, _VECTOR.as_pointer())

    def prefetch(self, address: Any, cache: int) -> None:
        address = self.builder.bitcast(address, cgutils.voidptr_t)
        emit_call(
            self.builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(_I32, (0, cache, 1))
        )

    def update(self, cell: tuple[int, int], combine: Any, value: Any) -> None:
        builder = self.builder
        builder.store(combine(builder, builder.load(self.sums[cell]), value), self.sums[cell])

    def multiply(self) -> None:
        builder, x = self.builder, self.operands
        rows = (builder.load(builder.gep(x.rows, [_I64(r)])) for r in range(self.height))
        starts = [builder.gep(x.a, [row]) for row in rows]
        panel, ahead = (cgutils.alloca_once_value(builder, each) for each in (x.panel, x.ahead))
        with cgutils.for_range(builder, x.run_count) as run:
            offset = builder.load(builder.gep(x.runs, [run.index]))
            with cgutils.for_range(builder, x.length) as term:
                b, wanted = builder.load(panel), builder.load(ahead)
                builder.store(builder.gep(b, [_I64(self.vectors * LANES)]), panel)
                builder.store(builder.gep(wanted, [x.step]), ahead)
                self.prefetch(wanted, _L2)
                for v in range(self.vectors):
                    self.prefetch(self.address(b, v + _VECTORS_AHEAD), _L1)
                row = [builder.load(self.address(b, v), align=4) for v in range(self.vectors)]
                for r, start in enumerate(starts):
                    at = builder.gep(builder.gep(start, [offset]), [term.index])
                    factor = emit_splat(builder, builder.load(at))
                    for v in range(self.vectors):
                        self.update((r, v), _add, _multiply(builder, factor, row[v]))

    def load(self, address: Any, is_masked: bool) -> Any:
        if not is_masked:
            return self.builder.load(address, align=4)
        arguments = address, _I32(4), self.mask, _VECTOR(None)
        return emit_call(self.builder, f"llvm.masked.load.v{LANES}f32.p0", _VECTOR, *arguments)

    def store(self, value: Any, address: Any, is_masked: bool) -> None:
        if is_masked:
            name = f"llvm.masked.store.v{LANES}f32.p0"
            emit_call(self.builder, name, ir.VoidType(), value, address, _I32(4), self.mask)
        else:
            self.builder.store(value, address, align=4)

    def finish(self, vectors: range, is_masked: bool) -> None:
        """All is read before anything is written, since the addend may be the output."""
        builder, x = self.builder, self.operands
        cells = list(itertools.product(range(self.height), vectors))
        with builder.if_then(x.has_bias):
            bias = {v: self.load(self.address(x.bias, v), is_masked) for v in vectors}
            for r, v in cells:
                self.update((r, v), _add, bias[v])
        with builder.if_then(x.has_addend):
            for r, v in cells:
                addend = self.load(self.address(x.addend, v, self.offsets[r]), is_masked)
                self.update((r, v), _add, addend)
        for bound, none, clamp in ((x.low, -math.inf, emit_max), (x.high, math.inf, emit_min)):
            with builder.if_then(builder.fcmp_ordered("!=", bound, bound.type(none))):
                limit = emit_splat(builder, bound)
                for cell in cells:
                    self.update(cell, clamp, limit)
        for r, v in cells:
            target = self.address(x.out, v, self.offsets[r])
            self.store(builder.load(self.sums[r, v]), target, is_masked)

    def emit(self) -> None:
        self.multiply()
        self.finish(range(self.vectors - 1), is_masked=False)
        # Before AVX-512 a masked move is slow, even if it takes every lane.
        with self.builder.if_else(self.is_whole) as branches:
            for branch, is_masked in zip(branches, (False, True), strict=True):
                with branch:
                    self.finish(range(self.vectors - 1, self.vectors), is_masked)


@intrinsic
def _multiply_tile(_: Any, operands: Any) -> Any:
    """Picks the smallest loop that covers the tile."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x = _Operands._make(
            element_pointer(context, builder, kind, x, _I64(0))
            if isinstance(kind, types.Array)
            else x
            for kind, x in zip(operands, cgutils.unpack_tuple(builder, arguments[0]), strict=True)
        )
        for shape in itertools.product(range(ROWS, 0, -2), range(PANEL, 0, -LANES)):
            fits = (
                builder.icmp_unsigned("<", builder.sub(_I64(size), wanted), _I64(step))
                for size, wanted, step in zip(shape, (x.height, x.width), (2, LANES), strict=True)
            )
            with builder.if_then(builder.and_(*fits)):
                _Tile(builder, shape[0], shape[1] // LANES, x).emit()

    return types.none(operands), emit


@inlined
def multiply_tile(
    height: int,
    width: int,
    a: In,
    rows: Table,
    runs: Table,
    length: int,
    panel: In,
    ahead: In,
    step: int,
    epilogue: Epilogue,
    pitch: int,
) -> None:
    """Sum (r, c) is that of a[rows[r] + run + k] * panel[term, c], for each run and k < length.

    Past `height`, `rows` repeats the last. Rows of the addend and the output are `pitch` apart.
    Each term also prefetches the next `step` elements of `ahead`, at most a cache line, so that
    weights arrive from memory while the earlier ones are used.
    """
    terms = height, width, a, rows, runs, runs.size, length, panel, ahead, step
    _multiply_tile((*terms, pitch, epilogue[0].size > 0, epilogue[1].size > 0, *epilogue))
