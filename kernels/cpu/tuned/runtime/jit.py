"""How tuned kernels are compiled, and how NumPy arrays are handed to them.

Numba has no 16-bit floats, so float16 travels as uint16 and bfloat16 as int16. The loads and
stores in `simd` know that, which lets one source serve all four dtypes.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar, cast

import numba
from numba import types

from placeops.registry import DType, compute_dtype, delay_fork, real_dtype

from ...progress import showing_progress
from .disk_cache import enable_disk_cache
from .flat import Flat
from .linking import LinkOnly

Function = TypeVar("Function", bound=Callable[..., Any])

# A task's annotations say how each argument is compiled. Arrays are contiguous, and arrive flat.
In: TypeAlias = Any
"""Read only, in the dtype that the task is specialised for."""
Out: TypeAlias = Any
WideIn: TypeAlias = Any
"""Read only, in the dtype of the arithmetic: float32 for 16-bit elements."""
WideOut: TypeAlias = Any
RealOut: TypeAlias = Any
"""Writable, in the real dtype that goes with complex elements."""
Sums: TypeAlias = Any
"""Writable float64."""
Bools: TypeAlias = Any
"""Read only."""

_CARRIERS = {"float16": types.uint16, "bfloat16": types.int16}
OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
CALLEE = OPTIONS | {"no_cpython_wrapper": True, "pipeline_class": LinkOnly}
"""For a function that Python never calls."""


def helper(function: Function) -> Function:
    """Compile a function for other compiled code. It cannot allocate, so slices cost nothing."""
    return cast(Function, numba.njit(_nrt=False, **CALLEE)(function))


def inlined(function: Function) -> Function:
    """A `helper` for inner loops."""
    jit = numba.njit(_nrt=False, forceinline=True, **CALLEE)
    return cast(Function, jit(function))


@contextlib.contextmanager
def _delay_interrupt() -> Iterator[None]:
    """Hold Ctrl-C back. Raised in one of LLVM's callbacks or finalisers, it would be swallowed."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *details: held.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def compile_entry(function: Callable[..., Any], signature: tuple[Any, ...], source: Any) -> Any:
    """Compile a GIL-free function for Python to call, cached on disk under the name of `source`.

    Arguments are unboxed as `signature` says, with no dispatch on their types.
    """
    with _delay_interrupt(), delay_fork(), showing_progress(source.__module__):
        dispatcher = numba.njit(nogil=True, **OPTIONS)(function)
        enable_disk_cache(dispatcher, source)
        return dispatcher.compile(signature)


def signature_of(function: Callable[..., Any], dtype: DType) -> tuple[Any, ...]:
    """Numba's types for annotations, which `from __future__ import annotations` keeps as text."""
    element = _CARRIERS.get(dtype.name) or numba.from_dtype(dtype)
    wide = numba.from_dtype(compute_dtype(dtype))
    meanings = {
        "In": Flat(element, readonly=True),
        "Out": Flat(element),
        "WideIn": Flat(wide, readonly=True),
        "WideOut": Flat(wide),
        "RealOut": Flat(numba.from_dtype(real_dtype(compute_dtype(dtype)))),
        "Sums": Flat(types.float64),
        "Bools": Flat(types.boolean, readonly=True),
        "int": types.int64,
        "float": types.float64,
        "bool": types.boolean,
    }
    kinds = (kind for name, kind in function.__annotations__.items() if name != "return")
    # Any other name is an alias `Annotated[Any, type]` in the function's module.
    return tuple(meanings.get(x) or function.__globals__[x].__metadata__[0] for x in kinds)


def cpu_features() -> str:
    """The triple and the features that Numba compiles for, as in "x86_64-... +avx2,-avx512f"."""
    from numba.core.registry import cpu_target

    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return f"{triple} {features}"


def has_float16_instructions() -> bool:
    """Without them LLVM would call conversion routines that Numba does not link."""
    return "+f16c" in cpu_features() or cpu_features().startswith(("aarch64", "arm64"))
