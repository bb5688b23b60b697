"""The innermost loop of every product: a tile of ROWS by PANEL sums, held in registers.

For each term it loads a row of a packed panel of B, and broadcasts one element from each row of A.
A is read where it lies, as runs of consecutive terms, so a convolution needs no patch matrix.
"""

import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..jit import In, Out, cpu_features, helper
from ..primitives.pointers import Table
from ..simd import LANES, _address, _arithmetic, _call, _splat

ROWS = 6
PANEL = LANES * (4 if "+avx512f" in cpu_features() else 1)
"""The sums then fill three quarters of the registers, with AVX-512, AVX2 and NEON alike."""

_I32, _I64, _VECTOR = ir.IntType(32), ir.IntType(64), ir.VectorType(ir.FloatType(), LANES)
_add, _multiply = _arithmetic("fadd"), _arithmetic("fmul")


def _vector_at(builder: Any, base: Any, index: int) -> Any:
    return builder.bitcast(builder.gep(base, [_I64(index)]), _VECTOR.as_pointer())


def _emit_tile(builder: Any, height: int, vectors: int, operands: list[Any]) -> None:
    a, rows, runs, count, length, panel, ahead, step, tile = operands
    cells = list(itertools.product(range(height), range(vectors)))
    sums = {cell: cgutils.alloca_once(builder, _VECTOR, zfill=True) for cell in cells}
    starts = [builder.gep(a, [builder.load(builder.gep(rows, [_I64(r)]))]) for r in range(height)]
    cursors = [cgutils.alloca_once_value(builder, each) for each in (panel, ahead)]
    with cgutils.for_range(builder, count) as run:
        offset = builder.load(builder.gep(runs, [run.index]))
        with cgutils.for_range(builder, length) as term:
            b, wanted = map(builder.load, cursors)
            builder.store(builder.gep(b, [_I64(vectors * LANES)]), cursors[0])
            builder.store(builder.gep(wanted, [step]), cursors[1])
            into_second_cache = _I32(0), _I32(2), _I32(1)
            wanted = builder.bitcast(wanted, cgutils.voidptr_t)
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), wanted, *into_second_cache)
            row = [builder.load(_vector_at(builder, b, v * LANES), align=4) for v in range(vectors)]
            for r, start in enumerate(starts):
                at = builder.gep(builder.gep(start, [offset]), [term.index])
                factor = _splat(builder, builder.load(at))
                for v in range(vectors):
                    product = _multiply(builder, factor, row[v])
                    builder.store(_add(builder, builder.load(sums[r, v]), product), sums[r, v])
    for r, v in cells:
        builder.store(builder.load(sums[r, v]), _vector_at(builder, tile, r * PANEL + v * LANES), 4)


@intrinsic
def _multiply_tile(_: Any, height: Any, width: Any, operands: Any) -> Any:
    """Picks the smallest loop that covers the tile."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = [
            _address(context, builder, kind, x, _I64(0)) if isinstance(kind, types.Array) else x
            for kind, x in zip(operands, cgutils.unpack_tuple(builder, arguments[2]), strict=True)
        ]
        for shape in itertools.product(range(2, ROWS + 1, 2), range(LANES, PANEL + 1, LANES)):
            fits = (
                builder.icmp_unsigned("<", builder.sub(_I64(size), wanted), _I64(step))
                for size, wanted, step in zip(shape, arguments, (2, LANES), strict=False)
            )
            with builder.if_then(builder.and_(*fits)):
                _emit_tile(builder, shape[0], shape[1] // LANES, values)

    return types.none(types.int64, types.int64, operands), emit


@helper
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
    tile: Out,
) -> None:
    """tile[r * PANEL + c] = the sum of a[rows[r] + run + k] * panel[term, c], for k < length.

    All ROWS of `rows` must be valid. Each term also prefetches the next `step` elements of `ahead`,
    at most a cache line, so that weights arrive from memory while the earlier ones are used.
    """
    _multiply_tile(height, width, (a, rows, runs, runs.size, length, panel, ahead, step, tile))
