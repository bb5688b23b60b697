"""The host: NumPy arrays, reference kernels in NumPy and tuned kernels in Numba."""

import functools
import sys
import warnings
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.kernels.composite.array_primitives import run_primitive
from placeops.kernels.discovery import kernels_in
from placeops.opdefs import PRIMITIVES
from placeops.registry import (
    FLOAT_DTYPES,
    Backend,
    Context,
    DebugAllocator,
    FallbackWarning,
    Shape,
    TensorMeta,
    get_op,
    reason_of,
    register_kernel,
    require,
)

from .dlpack import from_dlpack, is_host_producer
from .threads import get_num_threads
from .tuned import primitives

_STRIDED = ("mul", "mul_grad")
"""BLAS reads a transposed operand where it lies."""


class CpuBackend(Backend):
    name = "cpu"
    allows_threads = True
    prefers_nhwc = True

    def owns(self, array: Any) -> bool:
        return type(array) is np.ndarray

    def from_numpy(self, array: NDArray[Any], index: int) -> NDArray[Any]:
        return array

    def to_numpy(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def adopt(self, foreign: Any) -> NDArray[Any] | None:
        masked = sys.modules.get("numpy.ma")
        require(
            masked is None or not isinstance(foreign, masked.MaskedArray),
            "it is a masked array, and no op reads a mask; pass array.filled(value).",
        )
        if isinstance(foreign, np.ndarray | np.generic):
            return np.asarray(foreign)
        return from_dlpack(foreign) if is_host_producer(foreign) else None

    def probe(self) -> str:
        return f"NumPy {np.__version__}, {get_num_threads()} threads"

    def strided_view(
        self, base: NDArray[Any], shape: Shape, offset: int, strides: Shape
    ) -> NDArray[Any]:
        return np.ndarray(shape, base.dtype, base, offset, strides)

    def using_allocator(self, allocator: DebugAllocator) -> AbstractContextManager[None] | None:
        return allocator.in_numpy()

    def register_kernels(self) -> None:
        for op, kernel in kernels_in(f"{__name__}.reference"):
            register_kernel(op, device=self.name, dtypes=op.dtypes, name="reference")(kernel)
        for op, kernel in kernels_in(f"{__name__}.tuned"):
            options: dict[str, Any] = {"supports": _can_compile, "strided": op.name in _STRIDED}
            register_kernel(op, device=self.name, dtypes=op.dtypes, **options)(kernel)
        for name in PRIMITIVES:
            op = get_op(f"placeops::{name}")
            register = register_kernel(op, device=self.name, dtypes=op.dtypes, name="reference")
            register(functools.partial(_primitive, name))
            if name in primitives.KERNELS:
                register = register_kernel(
                    op, device=self.name, dtypes=FLOAT_DTYPES, supports=_can_compile_primitive
                )
                register(primitives.KERNELS[name])


def _primitive(name: str, ctx: Context, /, *inputs: NDArray[Any], **attrs: Any) -> Any:
    return run_primitive(name, ctx.outputs, *inputs, **attrs)


def _can_compile(first: TensorMeta, /, *others: Any, **attrs: Any) -> bool:
    """It needs Numba and, for float16, a CPU with float16 conversions."""
    if numba_problem() is not None:
        return False
    from .tuned.jit import has_float16_instructions

    return first.dtype != np.float16 or has_float16_instructions()


def _can_compile_primitive(*inputs: Any, **attrs: Any) -> bool:
    """It needs Numba and, for float16, a CPU with float16 conversions."""
    return all(_can_compile(x[0] if type(x) is tuple else x) for x in inputs)


@functools.cache
def numba_problem() -> str | None:
    """Why the tuned kernels cannot run, if so. Warns the first time that it is asked."""
    try:
        import numba

        problem = "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None
    except Exception as error:
        problem = reason_of(error)
    if problem is not None:
        message = f"Numba cannot be used, so cpu runs its slower reference kernels: {problem}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return problem
