"""A vector of LANES floats for compiled code, with arithmetic and bounded loads and stores.

Explicit vectors fix the order of every sum, so no fast-math flag is needed: NaN propagates, and
(x - a) - b stays as written. Only a multiply and an add may fuse. LLVM splits the vector into
whatever registers the machine has. A scalar operand is rounded to the vector's precision.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16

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
        # To nearest, ties to even. The carry could turn a NaN into a number, so keep those apart.
        odd = builder.and_(builder.lshr(bits, word(16)), word(1))
        rounded = builder.add(builder.add(bits, word(0x7FFF)), odd)
        kept = builder.select(builder.fcmp_unordered("uno", value, value), word(0x7FC00000), rounded)
        return builder.trunc(builder.lshr(kept, word(16)), short)
    return value


def _window(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> tuple[Any, Any, Any]:
    """The address of array[at], whether a whole vector fits there, and which lanes do."""
    struct = context.make_array(kind)(context, builder, array)
    left = builder.sub(struct.nitems, at)
    whole = builder.icmp_signed(">=", left, _I64(LANES))
    count = builder.select(builder.icmp_signed(">", left, _I64(0)), left, _I64(0))
    positions = _lanes(_I32)(list(range(LANES)))
    mask = builder.icmp_signed("<", positions, _splat(builder, builder.trunc(count, _I32)))
    vector = _lanes(context.get_data_type(kind.dtype))
    return builder.bitcast(builder.gep(struct.data, [at]), vector.as_pointer()), whole, mask


def _is_flat(kind: Any) -> bool:
    return isinstance(kind, types.Array) and kind.ndim == 1 and kind.layout == "C"


def _emit_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind, lane = signature.args[0], signature.return_type.lane
    if not _is_flat(kind):
        return _operand(context, builder, arguments[0], kind, lane)
    address, whole, mask = _window(context, builder, kind, *arguments[:2])
    stored, alignment = _lanes(context.get_data_type(kind.dtype)), kind.dtype.bitwidth // 8
    result = cgutils.alloca_once(builder, _lanes(_FLOATS[lane]))
    with builder.if_else(whole, likely=True) as (inside, at_the_end):
        with inside:
            builder.store(_decode(builder, builder.load(address, align=alignment), kind.dtype), result)
        with at_the_end:
            name = f"llvm.masked.load.{_suffix(stored)}.p0"
            part = _call(builder, name, stored, address, _I32(alignment), mask, stored(None))
            value = _decode(builder, part, kind.dtype)
            if len(arguments) == 3:
                fill = _operand(context, builder, arguments[2], signature.args[2], lane)
                value = builder.select(mask, value, fill)
            builder.store(value, result)
    return builder.load(result)


@intrinsic
def load(_: Any, source: Any, at: Any) -> Any:
    """source[at : at + LANES], with 0 past its end. A scalar stands for an array full of it."""
    lane = _wide(source.dtype if _is_flat(source) else source)
    return _VectorType(lane)(source, types.int64), _emit_load


@intrinsic
def load_or(_: Any, source: Any, at: Any, fill: Any) -> Any:
    """Like `load`, with `fill` past the end."""
    return _VectorType(_wide(source.dtype))(source, types.int64, fill), _emit_load


@intrinsic
def store(_: Any, target: Any, at: Any, vector: Any) -> Any:
    """target[at : at + LANES] = vector, as far as the target reaches."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, whole, mask = _window(context, builder, target, *arguments[:2])
        stored, alignment = _encode(builder, arguments[2], target.dtype), target.dtype.bitwidth // 8
        with builder.if_else(whole, likely=True) as (inside, at_the_end):
            with inside:
                builder.store(stored, address, align=alignment)
            with at_the_end:
                name = f"llvm.masked.store.{_suffix(stored.type)}.p0"
                _call(builder, name, ir.VoidType(), stored, address, _I32(alignment), mask)

    fits = _is_flat(target) and target.mutable and vector == _VectorType(_wide(target.dtype))
    return (types.none(target, types.int64, vector), emit) if fits else None


@intrinsic
def read(_: Any, source: Any, at: Any) -> Any:
    """source[at] as a float."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(source)(context, builder, arguments[0]).data
        return _decode(builder, builder.load(builder.gep(data, [arguments[1]])), source.dtype)

    return _wide(source.dtype)(source, types.int64), emit


@intrinsic
def write(_: Any, target: Any, at: Any, value: Any) -> Any:
    """target[at] = value, rounded to the element."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(target)(context, builder, arguments[0]).data
        builder.store(_encode(builder, arguments[2], target.dtype), builder.gep(data, [arguments[1]]))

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
            halves = [ir.VectorType(_I32, width)(list(range(at, at + width))) for at in (0, width)]
            value = combine(builder, *(builder.shuffle_vector(value, value, h) for h in halves))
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
    for last in [(_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)]:
        lower_builtin(function, *(_VectorType, *last)[-arity:])(lower)
        if arity == 1:
            break


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


def _library(name: str) -> Callable[..., Any]:
    return lambda builder, a, *rest: _call(builder, f"llvm.{name}.{_suffix(a.type)}", a.type, a, *rest)


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(sign, a, b)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


def maximum(a: Vector, b: Vector) -> Vector:
    """The larger in each lane, and `a` where either is NaN."""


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

total = _fold(_arithmetic("fadd"))
largest = _fold(_larger)
