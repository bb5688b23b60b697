"""The operations on vectors that only the primitives need."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..vector.codegen import (
    VectorType,
    define_lanewise,
    float_comparison,
    llvm_intrinsic,
    vector_of,
)
from ..vector.simd import LANES, Vector


def floor(a: Vector) -> Vector:
    """The largest whole number that is not above each lane."""


def fma(a: Vector, b: Vector, c: Vector) -> Vector:
    """a * b + c with one rounding, even on a machine that has no such instruction."""


def equal(a: Vector, b: Vector) -> Vector:
    """A mask of the lanes that are equal. NaN equals nothing."""


def libm_sin(a: Vector) -> Vector:
    """The C library's, one lane at a time."""


def libm_cos(a: Vector) -> Vector:
    """The C library's, one lane at a time."""


def libm_fmod(a: Vector, b: Vector) -> Vector:
    """The C library's, one lane at a time."""


define_lanewise(floor, 1, llvm_intrinsic("floor"))
define_lanewise(fma, 3, llvm_intrinsic("fma"))
define_lanewise(equal, 2, float_comparison("=="), mask=True)
define_lanewise(libm_sin, 1, llvm_intrinsic("sin"))
define_lanewise(libm_cos, 1, llvm_intrinsic("cos"))
define_lanewise(libm_fmod, 2, lambda builder, a, b: builder.frem(a, b))


@intrinsic
def every(_: Any, mask: Any) -> Any:
    """Whether a comparison held in all lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(LANES))
        return builder.icmp_signed("==", bits, bits.type(-1))

    return types.boolean(mask), emit


@intrinsic
def frexp(_: Any, vector: Any) -> Any:
    """m and e with x = m 2ᵉ and √½ <= m < √2, for a positive normal x."""
    info = np.finfo(vector.lane.name)
    lowest = int(info.dtype.type(math.sqrt(0.5)).view(f"i{info.bits // 8}"))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, word = arguments[0].type, vector_of(ir.IntType(info.bits))
        bits, shift = builder.bitcast(arguments[0], word), word(int(info.nmant))
        exponent = builder.ashr(builder.sub(bits, word(lowest)), shift)
        fraction = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), kind)
        exponent = builder.sitofp(builder.trunc(exponent, vector_of(ir.IntType(32))), kind)
        return context.make_tuple(builder, signature.return_type, (fraction, exponent))

    return types.UniTuple(VectorType(vector.lane), 2)(vector), emit
