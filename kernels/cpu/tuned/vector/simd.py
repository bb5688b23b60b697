"""A vector of LANES floats for compiled code, with arithmetic, loads and stores.

Explicit vectors fix the order of every sum, so no fast-math flag is needed: NaN propagates, and
(x - a) - b stays as written. Only a multiply and an add may fuse. LLVM splits the vector into
whatever registers the machine has. A scalar operand is rounded to the vector's precision.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..runtime.internals import borrowed
from .codegen import LANES as LANES
from .codegen import (
    LLVM_FLOATS,
    VectorType,
    define_lanewise,
    element_pointer,
    emit_call,
    emit_decode,
    emit_encode,
    emit_max,
    emit_min,
    emit_operand,
    emit_shuffle,
    emit_splat,
    float_comparison,
    float_instruction,
    lane_reduction,
    lane_type,
    llvm_intrinsic,
    vector_of,
)

_WIDTHS = (1, 2, 4, 8, 16)

Vector: TypeAlias = Any

_I32, _I64 = ir.IntType(32), ir.IntType(64)


# Loads and stores


def _is_flat(kind: Any) -> bool:
    return isinstance(kind, types.Array) and kind.ndim == 1 and kind.layout == "C"


def _pieces(
    builder: Any, address: Any, count: Any, widths: Iterable[int]
) -> Iterator[tuple[int, Any]]:
    """Emit a branch for each power of two in `count`, and yield its width and address.

    A partial vector moves in such pieces since masked moves are slow, or absent, before AVX-512.
    """
    for width in widths:
        with builder.if_then(cgutils.is_true(builder, builder.and_(count, _I64(width)))):
            start = builder.gep(address, [builder.and_(count, _I64(-2 * width))])
            piece = ir.VectorType(address.type.pointee, width)
            yield width, builder.bitcast(start, piece.as_pointer())


@intrinsic
def load(_: Any, source: Any, at: Any, count: Any) -> Any:
    """source[at : at + count], then zeros; 0 <= count <= LANES. A scalar fills every lane."""
    lane = lane_type(source.dtype if _is_flat(source) else source)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not _is_flat(source):
            return emit_operand(context, builder, arguments[0], source, lane)
        address = element_pointer(context, builder, source, *arguments[:2])
        slot = cgutils.alloca_once(builder, vector_of(address.type.pointee))
        builder.store(slot.type.pointee(None), slot)
        for width, piece in _pieces(builder, address, arguments[2], _WIDTHS):
            new = builder.load(piece, align=source.dtype.bitwidth // 8)
            padded = emit_shuffle(builder, new, new, (k % width for k in range(LANES)))
            order = [*range(width), *range(LANES, 2 * LANES - width)]
            builder.store(emit_shuffle(builder, padded, builder.load(slot), order), slot)
        return emit_decode(builder, builder.load(slot), source.dtype)

    return VectorType(lane)(source, types.int64, types.int64), emit


@intrinsic
def store(_: Any, target: Any, at: Any, count: Any, vector: Any) -> Any:
    """target[at : at + count] = the first `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = element_pointer(context, builder, target, *arguments[:2])
        slot = cgutils.alloca_once_value(builder, emit_encode(builder, arguments[3], target.dtype))
        for width, piece in _pieces(builder, address, arguments[2], reversed(_WIDTHS)):
            left = builder.load(slot)
            part = emit_shuffle(builder, left, left, range(width))
            builder.store(part, piece, align=target.dtype.bitwidth // 8)
            builder.store(emit_shuffle(builder, left, left, range(width, width + LANES)), slot)

    fits = _is_flat(target) and target.mutable and vector == VectorType(lane_type(target.dtype))
    return (types.none(target, types.int64, types.int64, vector), emit) if fits else None


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Start to bring array[at] into the cache. It may lie beyond the array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(
            element_pointer(context, builder, array, *arguments), cgutils.voidptr_t
        )
        for_reading, nearest_cache, as_data = _I32(0), _I32(3), _I32(1)
        emit_call(
            builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, nearest_cache, as_data
        )

    return types.none(array, types.int64), emit


@intrinsic
def mask_tail(_: Any, vector: Any, count: Any) -> Any:
    """The first `count` lanes, then zeros."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        limit = emit_splat(builder, builder.trunc(arguments[1], _I32))
        inside = builder.icmp_signed("<", vector_of(_I32)(list(range(LANES))), limit)
        return builder.select(inside, arguments[0], arguments[0].type(None))

    return vector(vector, types.int64), emit


@intrinsic
def advance(_: Any, array: Any, count: Any) -> Any:
    """array[count:], without the cost of clamping."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        view.data = builder.gep(view.data, [arguments[1]])
        view.nitems = builder.sub(view.nitems, arguments[1])
        view.shape = cgutils.pack_array(builder, [view.nitems])
        return borrowed(context, builder, array, view)

    return array(array, types.int64), emit


@intrinsic
def read(_: Any, source: Any, at: Any) -> Any:
    """source[at] as a float."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_decode(
            builder,
            builder.load(element_pointer(context, builder, source, *arguments)),
            source.dtype,
        )

    return lane_type(source.dtype)(source, types.int64), emit


@intrinsic
def write(_: Any, target: Any, at: Any, value: Any) -> Any:
    """target[at] = value, rounded to the element."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = element_pointer(context, builder, target, *arguments[:2])
        builder.store(emit_encode(builder, arguments[2], target.dtype), address)

    return types.none(target, types.int64, lane_type(target.dtype)), emit


@intrinsic
def rounded(_: Any, value: Any, like: Any) -> Any:
    """A scalar in the precision that arithmetic on the array `like` has."""
    lane = lane_type(like.dtype)
    return lane(lane, like), lambda context, builder, signature, arguments: arguments[0]


@intrinsic
def zeros(_: Any, like: Any) -> Any:
    """A vector of zeros, of the kind that `load(like, ...)` gives."""
    lane = lane_type(like.dtype)
    return VectorType(lane)(like), lambda *_: vector_of(LLVM_FLOATS[lane])(None)


@intrinsic
def is_double(_: Any, vector: Any) -> Any:
    """A constant, so the branch that it rules out is not compiled."""
    return types.boolean(vector), lambda *_: ir.IntType(1)(vector.lane == types.float64)


@intrinsic
def widen(_: Any, vector: Any) -> Any:
    """The vector in float64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if vector.lane == types.float64:
            return arguments[0]
        return builder.fpext(arguments[0], vector_of(ir.DoubleType()))

    return VectorType(types.float64)(vector), emit


@intrinsic
def narrow(_: Any, vector: Any, like: Any) -> Any:
    """A vector in the precision of another, which is no wider."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fptrunc(arguments[0], arguments[1].type)

    return like(vector, like), emit


# Arithmetic


def polynomial(single: Sequence[float], double: Sequence[float]) -> Any:
    """A function of a vector, with coefficients for each precision, the constant term first."""
    add, multiply = float_instruction("fadd"), float_instruction("fmul")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x = arguments[0]
        terms = [x.type(c) for c in (double if signature.args[0].lane == types.float64 else single)]

        def horner(terms: list[Any], x: Any) -> Any:
            *lower, result = terms
            for term in reversed(lower):
                result = add(builder, multiply(builder, result, x), term)
            return result

        # Two chains in x² halve the latency. The last steps, whose rounding counts, stay in one.
        if len(terms) > 7:
            square = multiply(builder, x, x)
            terms[2:] = [horner([horner(terms[k::2], square) for k in (2, 3)], x)]
        return horner(terms, x)

    return intrinsic(lambda _, vector: (vector(vector), emit))


def constant(single: float, double: float) -> Any:
    """A function of a vector, which gives the value for its precision."""
    return polynomial([single], [double])


def _as_exponent(builder: Any, a: Any) -> Any:
    word, fraction_bits = (_I32, 23) if a.type.element == ir.FloatType() else (_I64, 52)
    bits = builder.bitcast(a, vector_of(word))
    return builder.bitcast(builder.shl(bits, bits.type(fraction_bits)), a.type)


def minimum(a: Vector, b: Vector) -> Vector:
    """The smaller in each lane, and `a` where either is NaN."""


def as_exponent(a: Vector) -> Vector:
    """The power of two whose biased exponent is the lowest bits of each lane."""


def maximum(a: Vector, b: Vector) -> Vector:
    """The larger in each lane, and `a` where either is NaN."""


def sqrt(a: Vector) -> Vector:
    """The square root in each lane."""


def copysign(a: Vector, b: Vector) -> Vector:
    """The magnitude of `a` with the sign of `b`."""


def where(mask: Vector, a: Vector, b: Vector) -> Vector:
    """`a` in the lanes where a comparison held, and `b` in the others."""


for _plain, _in_place, _instruction in [
    (operator.add, operator.iadd, "fadd"),
    (operator.sub, operator.isub, "fsub"),
    (operator.mul, operator.imul, "fmul"),
    (operator.truediv, operator.itruediv, "fdiv"),
]:
    define_lanewise(_plain, 2, float_instruction(_instruction))
    define_lanewise(_in_place, 2, float_instruction(_instruction))
define_lanewise(operator.neg, 1, lambda builder, a: builder.fneg(a))
define_lanewise(abs, 1, llvm_intrinsic("fabs"))
define_lanewise(maximum, 2, emit_max)
define_lanewise(minimum, 2, emit_min)
define_lanewise(as_exponent, 1, _as_exponent)
define_lanewise(sqrt, 1, llvm_intrinsic("sqrt"))
define_lanewise(copysign, 2, llvm_intrinsic("copysign"))
define_lanewise(operator.lt, 2, float_comparison("<"), mask=True)
define_lanewise(operator.gt, 2, float_comparison(">"), mask=True)
define_lanewise(where, 3, lambda builder, mask, a, b: builder.select(mask, a, b))

horizontal_sum = lane_reduction(float_instruction("fadd"))
horizontal_max = lane_reduction(emit_max)
