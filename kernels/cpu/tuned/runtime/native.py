"""What the thread pool needs below Numba's level: atomics, locks and function pointers."""

import ctypes
import os
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .flat import Flat
from .internals import call_compiled

_WORD, _POINTER = ir.IntType(64), ir.IntType(8).as_pointer()
_TRAMPOLINE = ir.FunctionType(ir.IntType(1), [_POINTER, _WORD])

yield_core = types.ExternalFunction(
    "SwitchToThread" if os.name == "nt" else "sched_yield", types.int32()
)
get_float_modes = types.ExternalFunction("fegetenv", types.int32(types.intp))
set_float_modes = types.ExternalFunction("fesetenv", types.int32(types.intp))
# CPython's portable locks, which need no GIL and may be released by any thread.
allocate_lock = types.ExternalFunction("PyThread_allocate_lock", types.intp())
acquire_lock = types.ExternalFunction("PyThread_acquire_lock", types.int32(types.intp, types.int32))
release_lock = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))


def default_float_modes() -> int:
    """FE_DFL_ENV, for `set_float_modes`. It is a symbol on macOS, and -1 in glibc and musl."""
    if sys.platform == "darwin":
        return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(None), "_FE_DFL_ENV"))
    return -1


@intrinsic
def stack_fenv(_: Any) -> Any:
    """The address of room for any platform's fenv_t, on the caller's stack."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.ArrayType(_WORD, 14)), _WORD)

    return types.intp(), emit


def _word(builder: Any, base: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(base, _WORD.as_pointer()), [index])


@intrinsic
def atomic_load(_: Any, base: Any, index: Any) -> Any:
    """Atomically read the int64 number `index` from the address `base`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_word(builder, *arguments), "seq_cst", 8, typ=_WORD)

    return types.int64(types.int64, types.int64), emit


def _update(operation: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw(
            operation, _word(builder, *arguments[:2]), arguments[2], "seq_cst"
        )

    return intrinsic(lambda _, base, index, value: (types.int64(*[types.int64] * 3), emit))


exchange, fetch_add = _update("xchg"), _update("add")


@intrinsic
def compare_exchange(_: Any, base: Any, index: Any, expected: Any, value: Any) -> Any:
    """Compare and swap. True if it swapped."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        outcome = builder.cmpxchg(_word(builder, *arguments[:2]), *arguments[2:], "seq_cst")
        return builder.extract_value(outcome, 1)

    return types.boolean(*[types.int64] * 4), emit


def closure_maker(dispatcher: Any) -> Any:
    """An intrinsic that binds `dispatcher(task, *bound)` to a tuple, for `call_closure`.

    It returns two addresses: of a function, and of a copy of the tuple on the caller's stack.
    """

    @intrinsic
    def make_closure(_: Any, bound: Any) -> Any:
        kinds = (types.int64, *(k.ordinary() if isinstance(k, Flat) else k for k in bound))
        dispatcher.compile(kinds)  # now, so that a fault in it is reported as one of typing

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            module, saved = builder.module, cgutils.alloca_once_value(builder, arguments[0])
            trampoline = ir.Function(module, _TRAMPOLINE, module.get_unique_name("trampoline"))
            trampoline.linkage = "internal"
            inner = ir.IRBuilder(trampoline.append_basic_block())
            values = inner.load(inner.bitcast(trampoline.args[0], saved.type))
            operands = [trampoline.args[1], *cgutils.unpack_tuple(inner, values, len(bound))]
            succeeded, _ = call_compiled(context, inner, dispatcher, kinds, operands)
            inner.ret(succeeded)
            addresses = [builder.ptrtoint(each, _WORD) for each in (trampoline, saved)]
            return context.make_tuple(builder, signature.return_type, addresses)

        return types.UniTuple(types.int64, 2)(bound), emit

    return make_closure


@intrinsic
def call_closure(_: Any, function: Any, bound: Any, task: Any) -> Any:
    """Run one task. False if it raised."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        callee = builder.inttoptr(arguments[0], _TRAMPOLINE.as_pointer())
        return builder.call(callee, [builder.inttoptr(arguments[1], _POINTER), arguments[2]])

    return types.boolean(*[types.int64] * 3), emit


@intrinsic
def call_parallel(_: Any, parallel: Any, function: Any, bound: Any) -> Any:
    """GOMP_parallel: each thread of the caller's team runs a closure that ignores its task."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        unsigned = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_WORD, _WORD, unsigned, unsigned])
        callee = builder.inttoptr(arguments[0], kind.as_pointer())
        builder.call(callee, [*arguments[1:], unsigned(0), unsigned(0)])

    return types.none(*[types.int64] * 3), emit
