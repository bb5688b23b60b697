"""How tuned kernels are compiled, and how NumPy arrays are handed to them.

Numba has no 16-bit floats, so float16 travels as uint16 and bfloat16 as int16. The loads and
stores in `simd` know that, which lets one source serve all four dtypes. So a real int16
must never reach them.
"""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar, cast

import numba
from numba import types
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock

from placeops.kernels.common import warn_of_loss
from placeops.registry import DType, compute_dtype, delay_fork, real_dtype

from .flat import Flat
from .internals import NO_C_WRAPPER, NO_PYTHON_WRAPPER, NO_REFERENCE_COUNTS, cpu_features
from .progress import showing_progress

Function = TypeVar("Function", bound=Callable[..., Any])

# A task's annotations say how each argument is compiled. Arrays are contiguous, and arrive flat.
In: TypeAlias = Any
"""Read only, in the dtype that the task is specialized for."""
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

CARRIERS = {"float16": types.uint16, "bfloat16": types.int16}


@functools.cache
def _callee_pipeline() -> Any:
    try:
        from .linking import tried_pipeline

        return tried_pipeline()
    except Exception as error:
        warn_of_loss("Numba's pipeline has changed, so cpu kernels take longer to compile", error)
        return Compiler


OPTIONS = {"error_model": "numpy"} | NO_C_WRAPPER
CALLEE = OPTIONS | NO_PYTHON_WRAPPER | {"pipeline_class": lambda *args: _callee_pipeline()(*args)}
"""The options for a function that Python never calls."""


def helper(function: Function) -> Function:
    """Compile a function for other compiled code.

    It has no reference counting, so it cannot allocate, and a view costs no atomic operation.
    """
    return cast(Function, numba.njit(**CALLEE, **NO_REFERENCE_COUNTS)(function))


def inlined(function: Function) -> Function:
    """A `helper` for inner loops."""
    jit = numba.njit(forceinline=True, **CALLEE, **NO_REFERENCE_COUNTS)
    return cast(Function, jit(function))


def prefixed(prefix: str) -> Callable[[Any], Any]:
    """Renames a template's inner functions, since compiled code is linked and cached by name."""

    def rename(function: Any) -> Any:
        function.__qualname__ = function.__name__ = f"{prefix}_{function.__name__}"
        return function

    return rename


@contextlib.contextmanager
def _delay_interrupt() -> Iterator[None]:
    """Hold Ctrl-C back. Raised in one of LLVM's callbacks or finalizers, it would be swallowed."""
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


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """A block in which this thread alone uses LLVM, undisturbed by Ctrl-C or a fork."""
    with _delay_interrupt(), delay_fork(), global_compiler_lock:
        yield


_cache_errors: list[Exception] = []


def _compile_cached(dispatcher: Any, signature: tuple[Any, ...], source: Any) -> Any:
    if _cache_errors:
        return dispatcher.compile(signature)
    try:
        from .disk_cache import enable_disk_cache

        enable_disk_cache(dispatcher, source, on_error=_cache_errors.append)
    except Exception as error:
        _cache_errors.append(error)
    entry = dispatcher.compile(signature)
    if _cache_errors:
        consequence = "Numba's cache has changed, so each process compiles its cpu kernels"
        warn_of_loss(consequence, _cache_errors[0])
    return entry


def compile_entry(function: Callable[..., Any], signature: tuple[Any, ...], source: Any) -> Any:
    """Compile a GIL-free function for Python to call, cached on disk under the name of `source`.

    Arguments are unboxed as `signature` says, with no dispatch on their types.
    """
    with compiling(), showing_progress(source.__module__):
        return _compile_cached(numba.njit(nogil=True, **OPTIONS)(function), signature, source)


def numba_signature(function: Callable[..., Any], dtype: DType) -> tuple[Any, ...]:
    """Numba's types for annotations, which `from __future__ import annotations` keeps as text."""
    element = CARRIERS.get(dtype.name) or numba.from_dtype(dtype)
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


def has_float16_instructions() -> bool:
    """Without them LLVM would call conversion routines that Numba does not link."""
    return "+f16c" in cpu_features() or cpu_features().startswith(("aarch64", "arm64"))
