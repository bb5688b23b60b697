"""A Numba pipeline for functions that only other compiled code calls.

Numba optimizes each function and makes machine code for it, and then does both again in every
caller. These functions are only linked, so that the work is done once, in the entry.
"""

from typing import Any

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from .internals import NO_C_WRAPPER, NO_PYTHON_WRAPPER


class _WithoutEngine:
    def __init__(self, codegen: Any) -> None:
        self._codegen = codegen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codegen, name)

    def set_env(self, *_: Any) -> None:
        """There is no machine code whose global it could set."""


class _Library(JITCodeLibrary):  # type: ignore[misc]
    @property
    def codegen(self) -> Any:
        return _WithoutEngine(self._codegen)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class _LinkOnly(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


def tried_pipeline() -> Any:
    """The pipeline, once a function that it compiled has been linked and run. Raises if not."""
    options = NO_C_WRAPPER | NO_PYTHON_WRAPPER
    double = numba.njit(pipeline_class=_LinkOnly, **options)(lambda x: 2 * x)
    if numba.njit(**NO_C_WRAPPER)(lambda x: double(x))(3) != 6:
        raise ArithmeticError("a linked function gave a wrong result")
    return _LinkOnly
