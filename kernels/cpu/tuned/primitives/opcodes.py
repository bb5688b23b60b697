"""The loops that the elementwise interpreter calls, each for one op or for a whole chain.

Each is compiled at its first use, so a program waits only for the ops that it has. A loop takes
a count of at least LANES, the registers, and its instruction: the opcode, the result's register,
and for each operand a register and a mask on offsets. A mask of 0 repeats the first vector.
"""

import functools
import hashlib
import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from placeops.registry import FLOAT_DTYPES, HALF_DTYPES, INT_DTYPES, as_dtype

from ..runtime.internals import call_compiled
from ..runtime.jit import CARRIERS, compile_entry
from ..runtime.pointers import pointer
from ..vector.codegen import (
    LLVM_FLOATS,
    VectorType,
    element_pointer,
    emit_call,
    emit_decode,
    emit_encode,
    type_suffix,
    vector_of,
)
from ..vector.simd import LANES
from . import DTYPES
from .formulas import FORMULAS

_WORD = ir.IntType(64)
_LOOP = ir.FunctionType(ir.VoidType(), [_WORD, _WORD.as_pointer(), _WORD.as_pointer()])
_SINGLES, _DOUBLES = vector_of(ir.FloatType()), vector_of(ir.DoubleType())


class Loop(NamedTuple):
    """Dtypes go by name. Values are numbered through the operands, and then through the ops."""

    operands: tuple[str, ...]
    ops: tuple[tuple[str, tuple[int, ...], str], ...]
    """Each one's name, its values and its result's dtype."""
    scalars: tuple[int, ...] = ()
    """The operands whose mask is known to be 0."""

    @classmethod
    def of_one(cls, op: str, result: str, *operands: str) -> "Loop":
        return cls(operands, ((op, tuple(range(len(operands))), result),))


def _to_floats(builder: Any, stored: Any, element: Any, floats: Any) -> Any:
    if element == types.boolean:
        return builder.select(
            builder.icmp_signed("!=", stored, stored.type(0)), floats(1), floats(0)
        )
    if element in (types.int32, types.int64):
        return builder.sitofp(stored, floats)
    return builder.fpext(emit_decode(builder, stored, element), floats)


def _rounded_to_odd(builder: Any, value: Any) -> Any:
    """float64 to float32, with a trace of what was dropped for a second rounding to see."""
    near, word = builder.fptrunc(value, _SINGLES), vector_of(ir.IntType(32))
    sizes = [
        emit_call(builder, f"llvm.fabs.{type_suffix(_DOUBLES)}", _DOUBLES, each)
        for each in (builder.fpext(near, _DOUBLES), value)
    ]
    grew, changed = (builder.zext(builder.fcmp_ordered(x, *sizes), word) for x in (">", "!="))
    bits = builder.or_(builder.sub(builder.bitcast(near, word), grew), changed)
    return builder.bitcast(bits, _SINGLES)


def _from_floats(builder: Any, value: Any, element: Any, stored: Any) -> Any:
    if element == types.boolean:
        return builder.zext(builder.fcmp_unordered("!=", value, value.type(0)), stored)
    if element in (types.int32, types.int64):
        limit = 2.0 ** (element.bitwidth - 1)
        number = builder.select(builder.fcmp_ordered("ord", value, value), value, value.type(0))
        is_low = builder.fcmp_ordered("<", number, value.type(-limit))
        is_high = builder.fcmp_ordered(">=", number, value.type(limit))
        whole = builder.select(is_low, stored(-int(limit)), builder.fptosi(number, stored))
        return builder.select(is_high, stored(int(limit) - 1), whole)
    if element in LLVM_FLOATS:
        return builder.fptrunc(value, stored)
    single = _rounded_to_odd(builder, value) if value.type == _DOUBLES else value
    # Cut to 16 bits, a signalling NaN could become an infinity.
    is_number = builder.fcmp_ordered("ord", single, single)
    return emit_encode(builder, builder.select(is_number, single, _SINGLES(math.nan)), element)


def _emit_op(
    context: Any, builder: Any, op: str, values: list[tuple[Any, Any]], element: Any
) -> Any:
    """Values come with their elements' types. They and the result are as memory would hold them."""
    is_double = types.float64 in (element, *(own for _, own in values))
    lane = types.float64 if is_double else types.float32
    floats, kinds = vector_of(LLVM_FLOATS[lane]), (VectorType(lane),) * len(values)
    operands = [_to_floats(builder, *each, floats) for each in values]
    _, value = call_compiled(context, builder, FORMULAS[op], kinds, operands)
    if element in LLVM_FLOATS:  # or this op's multiply could fuse with the next one's add
        value = emit_call(builder, f"llvm.arithmetic.fence.{type_suffix(floats)}", floats, value)
    return _from_floats(builder, value, element, vector_of(context.get_data_type(element)))


def _emit_loop(context: Any, module: Any, loop: Loop) -> Any:
    """The last vector may overlap the one before."""
    names = (*loop.operands, *(dtype for *_, dtype in loop.ops))
    elements = [CARRIERS.get(name) or numba.from_dtype(as_dtype(name)) for name in names]
    function = ir.Function(module, _LOOP, module.get_unique_name("loop"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    count, registers, instruction = function.args

    def word(k: int) -> Any:
        return builder.load(builder.gep(instruction, [_WORD(k)]))

    def block(register: Any, element: Any) -> Any:
        address = builder.load(builder.gep(registers, [register]))
        return pointer(builder, address, context.get_data_type(element))

    def vector_at(block: Any, at: Any) -> Any:
        """No prefetch: on long streams the hardware's is faster alone."""
        return builder.bitcast(builder.gep(block, [at]), vector_of(block.type.pointee).as_pointer())

    out, last = block(word(1), elements[-1]), builder.sub(count, _WORD(LANES))
    operands = [
        (block(word(2 + 2 * k), elements[k]), word(3 + 2 * k)) for k in range(len(loop.operands))
    ]
    scalars = {k: builder.load(vector_at(operands[k][0], _WORD(0)), align=1) for k in loop.scalars}
    with cgutils.for_range_slice(builder, _WORD(0), count, _WORD(LANES)) as (at, _):
        at = builder.select(builder.icmp_signed("<", at, last), at, last)
        values = [
            scalars.get(k) or builder.load(vector_at(start, builder.and_(at, mask)), align=1)
            for k, (start, mask) in enumerate(operands)
        ]
        for op, read, _ in loop.ops:
            given = [(values[k], elements[k]) for k in read]
            values.append(_emit_op(context, builder, op, given, elements[len(values)]))
        builder.store(values[-1], vector_at(out, at), align=1)
    builder.ret_void()
    return function


@functools.cache
def opcode(loop: Loop) -> int:
    """The address of a loop's code."""

    @intrinsic
    def address_of_loop(_: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.ptrtoint(_emit_loop(context, builder.module, loop), _WORD)

        return types.int64(), emit

    def entry(name: str) -> Any:
        return address_of_loop()

    # Compiled code is linked by its name, and cached by its signature.
    name = hashlib.sha256(repr(loop).encode()).hexdigest()[:32]
    entry.__qualname__ = f"loop_{name}.entry"
    return int(compile_entry(entry, (types.Omitted(name),), _emit_loop)(name))


@intrinsic
def execute(_: Any, count: Any, registers: Any, code: Any, at: Any) -> Any:
    """Run the instruction that starts at code[at]."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        first = element_pointer(context, builder, registers, arguments[1], _WORD(0))
        instruction = element_pointer(context, builder, code, *arguments[2:])
        loop = pointer(builder, builder.load(instruction), _LOOP)
        builder.call(loop, [arguments[0], first, instruction])

    return types.none(types.int64, registers, code, types.int64), emit


def single_ops() -> Iterator[tuple[str, ...]]:
    """The arguments of `Loop.of_one` that any chain can need."""
    for wide in ("float32", "float64"):
        for op, formula in FORMULAS.items():
            operands = [wide] * len(inspect.signature(formula).parameters)
            if op == "cast":
                yield from ((op, each, wide) for each in (*FLOAT_DTYPES, *INT_DTYPES, "bool"))
                yield from ((op, wide, each) for each in (*INT_DTYPES, "bool"))
            elif op == "where":
                yield op, wide, "bool", wide, wide
            elif wide in DTYPES[op]:
                yield op, "bool" if op in ("equal", "less") else wide, *operands
    yield from (("cast", "float32", each) for each in HALF_DTYPES)
    yield from (
        (op, "bool", "bool", "bool") for op in FORMULAS if "bool" in DTYPES[op] and op != "cast"
    )
