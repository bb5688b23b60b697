"""A vector of LANES floats for compiled code, with arithmetic, loads and stores.

Explicit vectors fix the order of every sum, so no fast-math flag is needed: NaN propagates, and
(x - a) - b stays as written. Only a multiply and an add may fuse. LLVM splits the vector into
whatever registers the machine has. A scalar operand is rounded to the vector's precision.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
_WIDTHS = (1, 2, 4, 8, 16)

Vector: TypeAlias = Any

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS = {types.float32: ir.FloatType(), types.float64: ir.DoubleType()}
_FLOAT16_BITS, _BFLOAT16_BITS = types.uint16, types.int16


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lane: Any) -> None:
        self.lane = lane
        super().__init__(f"{lane}x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, _lanes(_FLOATS.get(kind.lane, ir.IntType(1))))


def _lanes(lane: Any) -> Any:
    return ir.VectorType(lane, LANES)


def _like(value: Any, lane: Any) -> Any:
    """The type with this lane, as a vector if `value` is one."""
    return _lanes(lane) if isinstance(value.type, ir.VectorType) else lane


def _splat(builder: Any, scalar: Any) -> Any:
    one = builder.insert_element(_lanes(scalar.type)(ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(one, one, _lanes(_I32)(None))


def _operand(context: Any, builder: Any, value: Any, kind: Any, lane: Any) -> Any:
    if isinstance(kind, _VectorType):
        return value
    return _splat(builder, context.cast(builder, value, kind, lane))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _suffix(vector: Any) -> str:
    return f"v{LANES}{vector.element.intrinsic_name}"


# Elements in memory, and the floats that they stand for


def _wide(element: Any) -> Any:
    return types.float64 if element == types.float64 else types.float32


def _decode(builder: Any, stored: Any, element: Any) -> Any:
    single = _like(stored, ir.FloatType())
    if element == _FLOAT16_BITS:
        return builder.fpext(builder.bitcast(stored, _like(stored, ir.HalfType())), single)
    if element == _BFLOAT16_BITS:
        bits = builder.zext(stored, _like(stored, _I32))
        return builder.bitcast(builder.shl(bits, bits.type(16)), single)
    return stored


def _encode(builder: Any, value: Any, element: Any) -> Any:
    short = _like(value, ir.IntType(16))
    if element == _FLOAT16_BITS:
        return builder.bitcast(builder.fptrunc(value, _like(value, ir.HalfType())), short)
    if element == _BFLOAT16_BITS:
        word = _like(value, _I32)
        bits = builder.bitcast(value, word)
        # To nearest, ties to even. A carry could turn a NaN into a number, so a NaN is only cut.
        odd = builder.and_(builder.lshr(bits, word(16)), word(1))
        is_number = builder.sext(builder.fcmp_ordered("ord", value, value), word)
        nudged = builder.add(bits, builder.and_(builder.add(odd, word(0x7FFF)), is_number))
        return builder.trunc(builder.lshr(nudged, word(16)), short)
    return value


def _is_flat(kind: Any) -> bool:
    return isinstance(kind, types.Array) and kind.ndim == 1 and kind.layout == "C"


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [at])


def _shuffle(builder: Any, a: Any, b: Any, lanes: Iterable[int]) -> Any:
    indices = list(lanes)
    return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(indices))(indices))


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
    lane = _wide(source.dtype if _is_flat(source) else source)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not _is_flat(source):
            return _operand(context, builder, arguments[0], source, lane)
        address = _address(context, builder, source, *arguments[:2])
        slot = cgutils.alloca_once(builder, _lanes(address.type.pointee))
        builder.store(slot.type.pointee(None), slot)
        for width, piece in _pieces(builder, address, arguments[2], _WIDTHS):
            new = builder.load(piece, align=source.dtype.bitwidth // 8)
            padded = _shuffle(builder, new, new, (k % width for k in range(LANES)))
            order = [*range(width), *range(LANES, 2 * LANES - width)]
            builder.store(_shuffle(builder, padded, builder.load(slot), order), slot)
        return _decode(builder, builder.load(slot), source.dtype)

    return _VectorType(lane)(source, types.int64, types.int64), emit


@intrinsic
def store(_: Any, target: Any, at: Any, count: Any, vector: Any) -> Any:
    """target[at : at + count] = the first `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, target, *arguments[:2])
        slot = cgutils.alloca_once_value(builder, _encode(builder, arguments[3], target.dtype))
        for width, piece in _pieces(builder, address, arguments[2], reversed(_WIDTHS)):
            left = builder.load(slot)
            part = _shuffle(builder, left, left, range(width))
            builder.store(part, piece, align=target.dtype.bitwidth // 8)
            builder.store(_shuffle(builder, left, left, range(width, width + LANES)), slot)

    fits = _is_flat(target) and target.mutable and vector == _VectorType(_wide(target.dtype))
    return (types.none(target, types.int64, types.int64, vector), emit) if fits else None


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Start to bring array[at] into the cache. It may lie beyond the array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *arguments), cgutils.voidptr_t)
        for_reading, nearest_cache, as_data = _I32(0), _I32(3), _I32(1)
        _call(
            builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, nearest_cache, as_data
        )

    return types.none(array, types.int64), emit


@intrinsic
def keep(_: Any, vector: Any, count: Any) -> Any:
    """The first `count` lanes, then zeros."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        limit = _splat(builder, builder.trunc(arguments[1], _I32))
        inside = builder.icmp_signed("<", _lanes(_I32)(list(range(LANES))), limit)
        return builder.select(inside, arguments[0], arguments[0].type(None))

    return vector(vector, types.int64), emit


@intrinsic
def skip(_: Any, array: Any, count: Any) -> Any:
    """array[count:], without the cost of clamping."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        view.data = builder.gep(view.data, [arguments[1]])
        view.nitems = builder.sub(view.nitems, arguments[1])
        view.shape = cgutils.pack_array(builder, [view.nitems])
        return impl_ret_borrowed(context, builder, array, view._getvalue())

    return array(array, types.int64), emit


@intrinsic
def read(_: Any, source: Any, at: Any) -> Any:
    """source[at] as a float."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _decode(
            builder, builder.load(_address(context, builder, source, *arguments)), source.dtype
        )

    return _wide(source.dtype)(source, types.int64), emit


@intrinsic
def write(_: Any, target: Any, at: Any, value: Any) -> Any:
    """target[at] = value, rounded to the element."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, target, *arguments[:2])
        builder.store(_encode(builder, arguments[2], target.dtype), address)

    return types.none(target, types.int64, _wide(target.dtype)), emit


@intrinsic
def rounded(_: Any, value: Any, like: Any) -> Any:
    """A scalar in the precision that arithmetic on the array `like` has."""
    lane = _wide(like.dtype)
    return lane(lane, like), lambda context, builder, signature, arguments: arguments[0]


@intrinsic
def zeros(_: Any, like: Any) -> Any:
    """A vector of zeros, of the kind that `load(like, ...)` gives."""
    lane = _wide(like.dtype)
    return _VectorType(lane)(like), lambda *_: _lanes(_FLOATS[lane])(None)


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
        return builder.fpext(arguments[0], _lanes(ir.DoubleType()))

    return _VectorType(types.float64)(vector), emit


# Arithmetic


def _fold(combine: Callable[..., Any]) -> Any:
    """A reduction over the lanes, as a balanced tree, that gives a float64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, width = arguments[0], LANES
        while width > 1:
            width //= 2
            low, high = (
                _shuffle(builder, value, value, range(at, at + width)) for at in (0, width)
            )
            value = combine(builder, low, high)
        scalar = builder.extract_element(value, _I32(0))
        return context.cast(builder, scalar, signature.args[0].lane, types.float64)

    return intrinsic(lambda _, vector: (types.float64(vector), emit))


def _lanewise(function: Any, arity: int, emit: Callable[..., Any], *, mask: bool = False) -> None:
    """Teach Numba `function` on vectors. Its last two operands may also be scalars."""

    def lane_of(kinds: Any) -> Any:
        lanes = {kind.lane for kind in kinds[-2:] if isinstance(kind, _VectorType)}
        return lanes.pop() if len(lanes) == 1 else None

    def result(*kinds: Any) -> Any:
        lane = lane_of(kinds)
        return lane and _VectorType(types.boolean if mask else lane)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lane = lane_of(signature.args)
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_operand(context, builder, *pair, lane) for pair in pairs))

    typers = [lambda a: result(a), lambda a, b: result(a, b), lambda a, b, c: result(a, b, c)]
    type_callable(function)(lambda _: typers[arity - 1])
    for last in [
        (_VectorType, _VectorType),
        (_VectorType, types.Number),
        (types.Number, _VectorType),
    ]:
        lower_builtin(function, *(_VectorType, *last)[-arity:])(lower)
        if arity == 1:
            break


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


def _library(name: str) -> Callable[..., Any]:
    return lambda builder, a, *rest: _call(
        builder, f"llvm.{name}.{_suffix(a.type)}", a.type, a, *rest
    )


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(sign, a, b)


def polynomial(single: Sequence[float], double: Sequence[float]) -> Any:
    """A function of a vector, with coefficients for each precision, the constant term first."""
    add, multiply = _arithmetic("fadd"), _arithmetic("fmul")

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


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", b, a), b, a)


def _as_exponent(builder: Any, a: Any) -> Any:
    word, fraction_bits = (_I32, 23) if a.type.element == ir.FloatType() else (_I64, 52)
    bits = builder.bitcast(a, _lanes(word))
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
    _lanewise(_plain, 2, _arithmetic(_instruction))
    _lanewise(_in_place, 2, _arithmetic(_instruction))
_lanewise(operator.neg, 1, lambda builder, a: builder.fneg(a))
_lanewise(abs, 1, _library("fabs"))
_lanewise(maximum, 2, _larger)
_lanewise(minimum, 2, _smaller)
_lanewise(as_exponent, 1, _as_exponent)
_lanewise(sqrt, 1, _library("sqrt"))
_lanewise(copysign, 2, _library("copysign"))
_lanewise(operator.lt, 2, _comparison("<"), mask=True)
_lanewise(operator.gt, 2, _comparison(">"), mask=True)
_lanewise(where, 3, lambda builder, mask, a, b: builder.select(mask, a, b))

total = _fold(_arithmetic("fadd"))
largest = _fold(_larger)
