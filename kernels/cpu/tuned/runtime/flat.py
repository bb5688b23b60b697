"""Hands a contiguous NumPy array of any rank to compiled code as a flat one.

Doing that with `ravel` and `view` in Python, and letting Numba infer the types again, would cost
more than all the rest of a small call. Only the item size is checked, which also lets the 16-bit
floats through as the integers that carry them.
"""

from typing import Any

from numba import types
from numba.extending import models, register_model, unbox

from .internals import flat_array, read_array


class Flat(types.Array):  # type: ignore[misc]
    def __init__(self, element: Any, *, readonly: bool = False) -> None:
        super().__init__(element, 1, "C", readonly, name=f"flat({element}, readonly={readonly})")

    def ordinary(self) -> Any:
        """The ordinary type with the same representation."""
        return types.Array(self.dtype, 1, "C", readonly=not self.mutable)


register_model(Flat)(models.ArrayModel)


@unbox(Flat)
def _unbox(kind: Flat, value: Any, unboxer: Any) -> Any:
    context, builder = unboxer.context, unboxer.builder
    header, not_an_array = read_array(unboxer, value, kind.dtype)
    itemsize = context.get_constant(types.intp, context.get_abi_sizeof(header.data.type.pointee))
    failed = builder.or_(not_an_array, builder.icmp_signed("!=", header.itemsize, itemsize))
    with builder.if_then(failed, likely=False):
        unboxer.pyapi.err_set_string("PyExc_TypeError", f"a compiled kernel expected {kind}")
    return flat_array(unboxer, kind, header.data, header.nitems, failed)
