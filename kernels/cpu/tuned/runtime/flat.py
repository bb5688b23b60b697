"""Hands a contiguous NumPy array of any rank to compiled code as a flat one.

Doing that with `ravel` and `view` in Python, and letting Numba infer the types again, would cost
more than all the rest of a small call. Only the item size is checked, which also lets the 16-bit
floats through as the integers that carry them.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox
from numba.np.arrayobj import populate_array

_MAX_RANK = 64
_POINTER = ir.IntType(8).as_pointer()
_ADAPTOR = ir.FunctionType(ir.IntType(32), [_POINTER, _POINTER])


class Flat(types.Array):  # type: ignore[misc]
    def __init__(self, element: Any, *, readonly: bool = False) -> None:
        super().__init__(element, 1, "C", readonly, name=f"flat({element}, readonly={readonly})")

    def ordinary(self) -> Any:
        """The ordinary type with the same representation."""
        return types.Array(self.dtype, 1, "C", readonly=not self.mutable)


register_model(Flat)(models.ArrayModel)


@unbox(Flat)
def _unbox(kind: Flat, value: Any, unboxer: Any) -> Any:
    context, builder, python = unboxer.context, unboxer.builder, unboxer.pyapi
    any_rank = context.make_array(types.Array(kind.dtype, _MAX_RANK, "C"))(context, builder)
    # Numba's adaptor that takes no reference: the caller keeps the array alive.
    pointers = [builder.bitcast(each, _POINTER) for each in (value, any_rank._getpointer())]
    adapt = cgutils.get_or_insert_function(builder.module, _ADAPTOR, "numba_adapt_ndarray")
    not_an_array = cgutils.is_not_null(builder, builder.call(adapt, pointers))
    itemsize = context.get_constant(types.intp, context.get_abi_sizeof(any_rank.data.type.pointee))
    failed = builder.or_(not_an_array, builder.icmp_signed("!=", any_rank.itemsize, itemsize))
    with builder.if_then(failed, likely=False):
        python.err_set_string("PyExc_TypeError", f"a compiled kernel expected {kind}")
    flat = context.make_array(kind)(context, builder)
    populate_array(flat, any_rank.data, [any_rank.nitems], [itemsize], itemsize, meminfo=None)
    return NativeValue(flat._getvalue(), is_error=failed)
