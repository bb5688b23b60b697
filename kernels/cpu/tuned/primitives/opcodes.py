"""The loops that the elementwise interpreter calls: one for each formula and its dtypes.

Each is compiled at its first use, so a program waits only for the ops that it has. A loop takes
a count of at least LANES, the address of its result, and for each operand an address and a mask
on offsets. A mask of 0 repeats the operand's first vector.
"""

import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from placeops.registry import FLOAT_DTYPES, INT_DTYPES, DType

from ..flat import Flat
from ..jit import _CARRIERS, compile_entry
from ..loops import AHEAD
from ..simd import _FLOATS, LANES, _call, _decode, _encode, _lanes, _suffix, _VectorType
from . import DTYPES
from .formulas import FORMULAS
from .pointers import pointer

MAX_OPERANDS = 3
_WORD = ir.IntType(64)
_LOOP = ir.FunctionType(ir.VoidType(), [_WORD] * (2 + 2 * MAX_OPERANDS))
_SINGLES, _DOUBLES = _lanes(ir.FloatType()), _lanes(ir.DoubleType())


def _to_floats(builder: Any, stored: Any, element: Any, floats: Any) -> Any:
    if element == types.boolean:
        return builder.select(
            builder.icmp_signed("!=", stored, stored.type(0)), floats(1), floats(0)
        )
    if element in (types.int32, types.int64):
        return builder.sitofp(stored, floats)
    return builder.fpext(_decode(builder, stored, element), floats)


def _rounded_to_odd(builder: Any, value: Any) -> Any:
    """float64 to float32, with a trace of what was dropped for a second rounding to see."""
    near, word = builder.fptrunc(value, _SINGLES), _lanes(ir.IntType(32))
    sizes = [
        _call(builder, f"llvm.fabs.{_suffix(_DOUBLES)}", _DOUBLES, each)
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
    if element in _FLOATS:
        return builder.fptrunc(value, stored)
    single = _rounded_to_odd(builder, value) if value.type == _DOUBLES else value
    # Cut to 16 bits, a signalling NaN could become an infinity.
    is_number = builder.fcmp_ordered("ord", single, single)
    return _encode(builder, builder.select(is_number, single, _SINGLES(math.nan)), element)


def _emit_loop(context: Any, module: Any, formula: Any, elements: Sequence[Any]) -> Any:
    """`elements` are the types of the result and the operands. The last vector may overlap."""
    lane = types.float64 if types.float64 in elements else types.float32
    kinds = (_VectorType(lane),) * (len(elements) - 1)
    formula.compile(kinds)
    compiled = formula.overloads[kinds]
    context.add_linking_libs([compiled.library])

    loop = ir.Function(module, _LOOP, module.get_unique_name("loop"))
    loop.linkage = "internal"
    builder = ir.IRBuilder(loop.append_basic_block())
    count, out, *operands = loop.args
    last = builder.sub(count, _WORD(LANES))
    with cgutils.for_range_slice(builder, _WORD(0), count, _WORD(LANES)) as (at, _):
        at = builder.select(builder.icmp_signed("<", at, last), at, last)

        def vector_at(address: Any, mask: Any, element: Any) -> Any:
            kind = context.get_data_type(element)
            start = builder.gep(pointer(builder, address, kind), [builder.and_(at, mask)])
            ahead = builder.bitcast(builder.gep(start, [_WORD(AHEAD)]), cgutils.voidptr_t)
            _call(
                builder, "llvm.prefetch.p0", ir.VoidType(), ahead, *map(cgutils.int32_t, (0, 3, 1))
            )
            return builder.bitcast(start, _lanes(kind).as_pointer())

        values = []
        for k, element in enumerate(elements[1:]):
            stored = builder.load(vector_at(*operands[2 * k : 2 * k + 2], element), align=1)
            values.append(_to_floats(builder, stored, element, _lanes(_FLOATS[lane])))
        _, value = context.call_internal_no_propagate(
            builder, compiled.fndesc, compiled.signature, values
        )
        target = vector_at(out, _WORD(-1), elements[0])
        builder.store(_from_floats(builder, value, elements[0], target.type.pointee), target, 1)
    builder.ret_void()
    return loop


@functools.cache
def opcode(op: str, *dtypes: DType) -> int:
    """The address of an op's loop, given the dtypes of its result and its operands."""
    formula: Any = FORMULAS[op]

    @intrinsic
    def address_of_loop(_: Any, arrays: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            loop = _emit_loop(context, builder.module, formula, [each.dtype for each in arrays])
            return builder.ptrtoint(loop, _WORD)

        return types.int64(arrays), emit

    def entry(arrays: Any) -> Any:
        return address_of_loop(arrays)

    # Empty arrays carry the dtypes, which makes those part of the name in the disk cache.
    entry.__qualname__ = f"{op}.entry"
    kinds = [Flat(_CARRIERS.get(each.name) or numba.from_dtype(each)) for each in dtypes]
    compiled = compile_entry(entry, (types.Tuple(kinds),), formula.py_func)
    return int(compiled(tuple(np.empty(0, each) for each in dtypes)))


@intrinsic
def call_opcode(_: Any, address: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        loop = pointer(builder, arguments[0], _LOOP)
        builder.call(loop, cgutils.unpack_tuple(builder, arguments[1]))

    return types.none(types.int64, types.UniTuple(types.int64, len(_LOOP.args))), emit


def all_opcodes() -> Iterator[tuple[str, ...]]:
    """The arguments of `opcode` that any chain can need, with dtypes by name."""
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
    yield from (("cast", "float32", each) for each in ("float16", "bfloat16"))
    yield from (
        (op, "bool", "bool", "bool") for op in FORMULAS if "bool" in DTYPES[op] and op != "cast"
    )
