"""Arrays as plain addresses, so that one compiled function serves any number and dtype of them."""

from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model, unbox

from .flat import Flat
from .internals import flat_array, read_array
from .jit import inlined

MAX_ARRAYS = 64
_WORD = ir.IntType(64)


class _Addresses(Flat):
    def __init__(self) -> None:
        types.Array.__init__(self, types.int64, 1, "C", readonly=True, name="addresses")


register_model(_Addresses)(models.ArrayModel)


@unbox(_Addresses)
def _unbox(kind: _Addresses, value: Any, unboxer: Any) -> Any:
    builder, python = unboxer.builder, unboxer.pyapi
    addresses = cgutils.alloca_once(builder, _WORD, MAX_ARRAYS)
    count = python.tuple_size(value)
    too_many = builder.icmp_unsigned(">", count, _WORD(MAX_ARRAYS))
    failed = cgutils.alloca_once_value(builder, too_many)
    with cgutils.for_range(builder, builder.select(too_many, _WORD(0), count)) as loop:
        signature = ir.FunctionType(value.type, [value.type, _WORD])
        item = cgutils.get_or_insert_function(builder.module, signature, "PyTuple_GetItem")
        array = builder.call(item, [value, loop.index])
        header, not_an_array = read_array(unboxer, array, types.uint8)
        builder.store(builder.or_(builder.load(failed), not_an_array), failed)
        builder.store(builder.ptrtoint(header.data, _WORD), builder.gep(addresses, [loop.index]))
    with builder.if_then(builder.load(failed), likely=False):
        python.err_set_string("PyExc_TypeError", "a compiled kernel expected a tuple of arrays")
    return flat_array(unboxer, kind, addresses, count, builder.load(failed))


Addresses: TypeAlias = Annotated[Any, _Addresses()]
"""A tuple of at most MAX_ARRAYS contiguous arrays, which arrives as the addresses of their data."""
Table: TypeAlias = Annotated[Any, Flat(types.int64, readonly=True)]
"""Read-only int64."""


def pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    """memcpy, without the call for a single float."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (pointer(builder, each, ir.IntType(8)) for each in arguments[:2])
        other, done = builder.append_basic_block(), builder.append_basic_block()
        switch = builder.switch(arguments[2], other)
        for size in (2, 4, 8):
            switch.add_case(size, block := builder.append_basic_block())
            builder.position_at_end(block)
            cgutils.raw_memcpy(builder, target, source, _WORD(size), 1)
            builder.branch(done)
        builder.position_at_end(other)
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)
        builder.branch(done)
        builder.position_at_end(done)

    return types.none(*[types.int64] * 3), emit


@intrinsic
def divide(_: Any, a: Any, b: Any) -> Any:
    """divmod of positive numbers, without Python's care for signs."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = builder.udiv(*arguments), builder.urem(*arguments)
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(types.int64, 2)(types.int64, types.int64), emit


@inlined
def offsets_of(index: int, axes: Table) -> tuple[int, int]:
    """Where an index lies in two arrays. Each axis, innermost first, is a size and two strides."""
    first = second = 0
    for at in range(0, axes.size, 3):
        index, position = divide(index, axes[at])
        first += position * axes[at + 1]
        second += position * axes[at + 2]
    return first, second
