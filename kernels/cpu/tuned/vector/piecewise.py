"""Piecewise polynomials, whose coefficients are looked up in registers.

With AVX-512, one permutation picks each lane's coefficient from 32. That takes a third of the
multiplications that an exponential times a rational function does. Other machines, and float64,
have no such table: `needs_formula` holds in every lane there, and the lookups compile away.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.polynomial import chebyshev, polynomial

from ..runtime.internals import cpu_features
from .codegen import VectorType, emit_call, float_instruction, vector_of
from .simd import LANES

_PIECES, _WIDTH, _DEGREE = 2 * LANES, 0.25, 7
_ROUNDER = 1.5 * 2**23 * _WIDTH
"""Adding it rounds to the middle of a piece, and leaves that piece's number in the lowest bits."""
TABLE_END = (_PIECES - 1) * _WIDTH


def _has_table(vector: Any) -> bool:
    return vector.lane == types.float32 and "+avx512f" in cpu_features()


def _coefficients(function: Callable[[float], float]) -> Any:
    """[power, piece], in the distance from the piece's middle. They fit at Chebyshev's nodes."""
    nodes = chebyshev.chebpts1(_DEGREE + 1) * _WIDTH / 2
    values = np.vectorize(function)(nodes[:, None] + _WIDTH * np.arange(_PIECES))
    return polynomial.polyfit(nodes, values, _DEGREE).astype(np.float32)


def piecewise(function: Callable[[float], float]) -> Any:
    """`function` on vectors, for 0 <= a <= TABLE_END or NaN."""
    add, multiply = float_instruction("fadd"), float_instruction("fmul")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a = arguments[0]
        if not _has_table(signature.args[0]):
            return a
        shifted = builder.fadd(a, a.type(_ROUNDER))
        piece = builder.bitcast(shifted, vector_of(ir.IntType(32)))
        distance = builder.fsub(a, builder.fsub(shifted, a.type(_ROUNDER)))
        *lower, result = (
            emit_call(builder, "llvm.x86.avx512.vpermi2var.ps.512", a.type, low, piece, high)
            for row in _coefficients(function).reshape(-1, 2, LANES).tolist()
            for low, high in [map(a.type, row)]
        )
        for term in reversed(lower):
            result = add(builder, multiply(builder, result, distance), term)
        return result

    return intrinsic(lambda _, vector: (vector(vector), emit))


@intrinsic
def needs_formula(_: Any, vector: Any) -> Any:
    """Whether any lane lies below -TABLE_END, and a mask of those that do."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x, mask = arguments[0], vector_of(ir.IntType(1))(True)
        if _has_table(vector):
            mask = builder.fcmp_ordered("<", x, x.type(-TABLE_END))
        bits = builder.bitcast(mask, ir.IntType(LANES))
        some = builder.icmp_signed("!=", bits, bits.type(0))
        return context.make_tuple(builder, signature.return_type, (some, mask))

    return types.Tuple((types.boolean, VectorType(types.boolean)))(vector), emit
