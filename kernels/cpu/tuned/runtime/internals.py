"""The undocumented parts of Numba without which no tuned kernel compiles.

`probe` finds out whether they still work, and cpu runs its reference kernels if they do not.
`disk_cache` and `linking` hold two more, which the kernels can do without.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.core.registry import cpu_target
from numba.extending import NativeValue
from numba.np.arrayobj import populate_array

NO_REFERENCE_COUNTS = {"_nrt": False}
NO_C_WRAPPER = {"no_cfunc_wrapper": True}
NO_PYTHON_WRAPPER = {"no_cpython_wrapper": True}

_MAX_RANK = 64
_ADAPTOR = "numba_adapt_ndarray"


def cpu_model() -> tuple[str, str, str]:
    """The triple, the CPU's name and the features that Numba compiles for."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


def cpu_features() -> str:
    """The triple and the features, as in "x86_64-... +avx2,-avx512f"."""
    triple, _, features = cpu_model()
    return f"{triple} {features}"


def read_array(unboxer: Any, value: Any, element: Any) -> tuple[Any, Any]:
    """The header of a NumPy array of any rank, and whether `value` is no array at all.

    It takes no reference: the caller keeps the array alive.
    """
    if not binding.address_of_symbol(_ADAPTOR):  # LLVM would end the process
        raise AttributeError(f"Numba has no {_ADAPTOR}")
    context, builder = unboxer.context, unboxer.builder
    header = context.make_array(types.Array(element, _MAX_RANK, "C"))(context, builder)
    pointers = [builder.bitcast(each, cgutils.voidptr_t) for each in (value, header._getpointer())]
    signature = ir.FunctionType(ir.IntType(32), [cgutils.voidptr_t] * 2)
    adapt = cgutils.get_or_insert_function(builder.module, signature, _ADAPTOR)
    return header, cgutils.is_true(builder, builder.call(adapt, pointers))


def flat_array(unboxer: Any, kind: Any, data: Any, size: Any, failed: Any) -> Any:
    """What an unboxer returns for a one-dimensional array that owns no memory."""
    context = unboxer.context
    itemsize = context.get_constant(types.intp, context.get_abi_sizeof(data.type.pointee))
    array = context.make_array(kind)(context, unboxer.builder)
    populate_array(array, data, [size], [itemsize], itemsize, meminfo=None)
    return NativeValue(array._getvalue(), is_error=failed)


def borrowed(context: Any, builder: Any, kind: Any, view: Any) -> Any:
    """What an intrinsic returns for a view of one of its arguments."""
    return impl_ret_borrowed(context, builder, kind, view._getvalue())


def call_compiled(
    context: Any, builder: Any, dispatcher: Any, kinds: tuple[Any, ...], operands: Sequence[Any]
) -> tuple[Any, Any]:
    """Emit a call of a jitted function. Gives whether it did not raise, and its result."""
    dispatcher.compile(kinds)
    compiled = dispatcher.overloads[kinds]
    context.add_linking_libs([compiled.library])
    status, result = context.call_internal_no_propagate(
        builder, compiled.fndesc, compiled.signature, operands
    )
    return status.is_ok, result
