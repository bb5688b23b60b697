"""How tuned kernels are compiled, and how NumPy arrays are handed to them.

Numba has no 16-bit floats, so float16 travels as uint16 and bfloat16 as int16. The loads and
stores in `simd` know that, which lets one source serve all four dtypes.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba import types

from placeops.registry import BFLOAT16, Array, DType, compute_dtype

from .disk_cache import enable_disk_cache

Function = TypeVar("Function", bound=Callable[..., Any])

# An entry point's annotations say how each argument is compiled. Arrays are flat and contiguous.
In: TypeAlias = Any
"""Read only, in the dtype that the entry point is specialised for."""
Out: TypeAlias = Any
WideIn: TypeAlias = Any
"""Read only, in the dtype of the arithmetic: float32 for 16-bit elements."""
WideOut: TypeAlias = Any
Sums: TypeAlias = Any
"""Writable float64."""
Progress: TypeAlias = Any
"""The counters that `threads.run_tasks` passes first."""

_CARRIERS: dict[DType, DType] = {
    np.dtype(np.float16): np.dtype(np.uint16),
    BFLOAT16: np.dtype(np.int16),
}
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}

# Held across a fork, or the child could inherit Numba's compiler lock from a thread it lacks.
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


def flat(array: Array) -> Array:
    """A contiguous array as an entry point takes it."""
    return array.ravel() if array.itemsize != 2 else array.ravel().view(_CARRIERS[array.dtype])


def helper(function: Function) -> Function:
    """Compile a function for other compiled code. It cannot allocate, so slices cost nothing."""
    return cast(Function, numba.njit(_nrt=False, no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A `helper` for inner loops."""
    jit = numba.njit(_nrt=False, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
    return cast(Function, jit(function))


class EntryPoint(dict[DType, Callable[..., Any]]):
    """Decorates a GIL-free function that Python calls as `function[dtype](...)`.

    Each dtype is compiled at its first use, for one signature, so that read-only inputs need no
    second compile. Its module must use `from __future__ import annotations`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __missing__(self, dtype: DType) -> Callable[..., Any]:
        with _compiling:
            if dtype not in self:
                dispatcher = numba.njit(nogil=True, **_OPTIONS)(self.function)
                enable_disk_cache(dispatcher)
                dispatcher.compile(self._signature(dtype))
                dispatcher.disable_compile()
                self[dtype] = dispatcher
        return self[dtype]

    def _signature(self, dtype: DType) -> tuple[Any, ...]:
        element = numba.from_dtype(_CARRIERS.get(dtype, dtype))
        wide = numba.from_dtype(compute_dtype(dtype))
        meanings = {
            "In": types.Array(element, 1, "C", readonly=True),
            "Out": element[::1],
            "WideIn": types.Array(wide, 1, "C", readonly=True),
            "WideOut": wide[::1],
            "Sums": types.float64[::1],
            "Progress": types.int64[::1],
            "int": types.int64,
            "float": types.float64,
            "bool": types.boolean,
        }
        annotations = self.function.__annotations__
        return tuple(meanings[kind] for name, kind in annotations.items() if name != "return")


def has_float16_instructions() -> bool:
    """Without them LLVM would call conversion routines that Numba does not link."""
    from numba.core.registry import cpu_target

    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))
