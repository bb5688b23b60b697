"""Numba's type for a vector of LANES floats, and what emits LLVM's instructions on one.

Kernels use `simd`. This is for writing a new intrinsic.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
LLVM_FLOATS = {types.float32: ir.FloatType(), types.float64: ir.DoubleType()}
_FLOAT16_BITS, _BFLOAT16_BITS = types.uint16, types.int16
_I32 = ir.IntType(32)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lane: Any) -> None:
        self.lane = lane
        super().__init__(f"{lane}x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, vector_of(LLVM_FLOATS.get(kind.lane, ir.IntType(1))))


def vector_of(lane: Any) -> Any:
    return ir.VectorType(lane, LANES)


def _like(value: Any, lane: Any) -> Any:
    """The type with this lane, as a vector if `value` is one."""
    return vector_of(lane) if isinstance(value.type, ir.VectorType) else lane


def emit_splat(builder: Any, scalar: Any) -> Any:
    one = builder.insert_element(vector_of(scalar.type)(ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(one, one, vector_of(_I32)(None))


def emit_operand(context: Any, builder: Any, value: Any, kind: Any, lane: Any) -> Any:
    if isinstance(kind, VectorType):
        return value
    return emit_splat(builder, context.cast(builder, value, kind, lane))


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def type_suffix(vector: Any) -> str:
    return f"v{LANES}{vector.element.intrinsic_name}"


def lane_type(element: Any) -> Any:
    return types.float64 if element == types.float64 else types.float32


def emit_decode(builder: Any, stored: Any, element: Any) -> Any:
    single = _like(stored, ir.FloatType())
    if element == _FLOAT16_BITS:
        return builder.fpext(builder.bitcast(stored, _like(stored, ir.HalfType())), single)
    if element == _BFLOAT16_BITS:
        bits = builder.zext(stored, _like(stored, _I32))
        return builder.bitcast(builder.shl(bits, bits.type(16)), single)
    return stored


def emit_encode(builder: Any, value: Any, element: Any) -> Any:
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


def element_pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [at])


def emit_shuffle(builder: Any, a: Any, b: Any, lanes: Iterable[int]) -> Any:
    indices = list(lanes)
    return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(indices))(indices))


def lane_reduction(combine: Callable[..., Any]) -> Any:
    """A reduction over the lanes, as a balanced tree, that gives a float64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, width = arguments[0], LANES
        while width > 1:
            width //= 2
            low, high = (
                emit_shuffle(builder, value, value, range(at, at + width)) for at in (0, width)
            )
            value = combine(builder, low, high)
        scalar = builder.extract_element(value, _I32(0))
        return context.cast(builder, scalar, signature.args[0].lane, types.float64)

    return intrinsic(lambda _, vector: (types.float64(vector), emit))


def define_lanewise(
    function: Any, arity: int, emit: Callable[..., Any], *, mask: bool = False
) -> None:
    """Teach Numba `function` on vectors. Its last two operands may also be scalars."""

    def lane_of(kinds: Any) -> Any:
        lanes = {kind.lane for kind in kinds[-2:] if isinstance(kind, VectorType)}
        return lanes.pop() if len(lanes) == 1 else None

    def result(*kinds: Any) -> Any:
        lane = lane_of(kinds)
        return lane and VectorType(types.boolean if mask else lane)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lane = lane_of(signature.args)
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(emit_operand(context, builder, *pair, lane) for pair in pairs))

    typers = [lambda a: result(a), lambda a, b: result(a, b), lambda a, b, c: result(a, b, c)]
    type_callable(function)(lambda _: typers[arity - 1])
    for last in [
        (VectorType, VectorType),
        (VectorType, types.Number),
        (types.Number, VectorType),
    ]:
        lower_builtin(function, *(VectorType, *last)[-arity:])(lower)
        if arity == 1:
            break


def float_instruction(instruction: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


def llvm_intrinsic(name: str) -> Callable[..., Any]:
    return lambda builder, a, *rest: emit_call(
        builder, f"llvm.{name}.{type_suffix(a.type)}", a.type, a, *rest
    )


def float_comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(sign, a, b)


def emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


def emit_min(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", b, a), b, a)
