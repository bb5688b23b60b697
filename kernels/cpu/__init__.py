"""The host: NumPy arrays, reference kernels in NumPy and tuned kernels in Numba."""

import functools
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.kernels.common import ceil_div, warn_of_loss
from placeops.kernels.composite.array_primitives import run_primitive
from placeops.kernels.discovery import kernels_in
from placeops.opdefs import PRIMITIVES
from placeops.opdefs.images.pool2d import pool_axes
from placeops.program import Program, Step
from placeops.registry import (
    FLOAT_DTYPES,
    INT_DTYPES,
    Backend,
    Context,
    DebugAllocator,
    Shape,
    TensorMeta,
    get_op,
    reason_of,
    register_kernel,
    require,
)

from . import constants
from .arena import with_arena
from .dlpack import from_dlpack, is_host_producer
from .threads import get_num_threads
from .tuned import primitives
from .tuned.runtime.memory import unpadded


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

    def fuse_steps(self, program: Any, steps: Sequence[Any]) -> Sequence[Any]:
        return primitives.fuse_chains(program, steps)

    def strides_of(self, array: NDArray[Any]) -> Shape:
        return tuple(array.strides)

    def strided_view(
        self, base: NDArray[Any], shape: Shape, offset: int, strides: Shape
    ) -> NDArray[Any]:
        return np.ndarray(shape, base.dtype, base, offset, strides)

    def using_allocator(self, allocator: DebugAllocator) -> AbstractContextManager[None] | None:
        in_numpy = allocator.in_numpy()
        return in_numpy and unpadded(in_numpy)

    def register_kernels(self) -> None:
        for op, kernel in kernels_in(f"{__name__}.reference"):
            register_kernel(op, device=self.name, dtypes=op.dtypes, name="reference")(kernel)
        for op, kernel in kernels_in(f"{__name__}.tuned"):
            options: dict[str, Any] = {"dtypes": op.dtypes, "supports": _can_compile}
            register_kernel(op, device=self.name, **options | _OPTIONS.get(op.name, {}))(kernel)
        for name in PRIMITIVES:
            op = get_op(f"placeops::{name}")
            register = register_kernel(op, device=self.name, dtypes=op.dtypes, name="reference")
            register(functools.partial(_primitive, name))
            if name in primitives.KERNELS:
                dtypes = primitives.DTYPES[name]
                supports = _can_compile_cast if name == "cast" else _can_compile_primitive
                # "default" stays free: released programs may register their own kernels under it.
                options = {"name": "tuned", "dtypes": dtypes, "strided": name in primitives.STRIDED}
                register = register_kernel(op, device=self.name, supports=supports, **options)
                register(primitives.KERNELS[name])
        options = _PRODUCT | {"name": "tuned", "supports": _can_multiply_matrices}
        register = register_kernel("placeops::matmul", device=self.name, **options)
        register(f"{__name__}.tuned.linalg.matmul:matmul")

    def compile_program(self, program: Program, steps: Sequence[Step]) -> Sequence[Step]:
        constants.declare(program.constants.values())
        return with_arena(program, self.fuse_steps(program, steps))


def _primitive(name: str, ctx: Context, /, *inputs: NDArray[Any], **attrs: Any) -> Any:
    return run_primitive(name, ctx.outputs, *inputs, **attrs)


def _can_compile(first: TensorMeta, /, *others: Any, **attrs: Any) -> bool:
    """It needs Numba and, for float16, a CPU with float16 conversions."""
    if numba_problem() is not None:
        return False
    from .tuned.runtime.jit import has_float16_instructions

    return first.dtype != np.float16 or has_float16_instructions()


def _can_compile_primitive(*inputs: Any, **attrs: Any) -> bool:
    """It needs Numba and, for float16, a CPU with float16 conversions."""
    return all(_can_compile(x[0] if type(x) is tuple else x) for x in inputs)


def _can_compile_cast(x: TensorMeta, *, dtype: str) -> bool:
    """It needs Numba, and casts floats to real dtypes and the others to float32 or float64."""
    targets = (*FLOAT_DTYPES, *INT_DTYPES, "bool") if x.dtype.name in FLOAT_DTYPES else ()
    is_tuned = dtype in (*targets, "float32", "float64")
    return is_tuned and _can_compile_primitive(x, TensorMeta((), dtype))


def _can_multiply(*inputs: TensorMeta | None, **attrs: Any) -> bool:
    """It needs Numba, and inputs that are not empty."""
    return all(x.size and _can_compile(x) for x in inputs if x)


def _can_multiply_matrices(x: TensorMeta, y: TensorMeta, *, transpose_y: bool, **_: bool) -> bool:
    """It needs Numba and inputs that are not empty, and leaves a matrix by a vector to BLAS."""
    is_vector = y.shape[-2 if transpose_y else -1] == 1 and x.shape[-1] * x.shape[-2] >= 1024
    return _can_multiply(x, y) and not is_vector


def _can_spread(x: TensorMeta, out_grad: TensorMeta, *, pooling_type: str, **attrs: Any) -> bool:
    """It needs Numba, sides from 1 to 2^24, and at most 16 windows over a pixel."""
    if not _can_multiply(x, out_grad) or max(x.shape) > 2**24:
        return False
    overlaps = [
        ceil_div(each.places, each.size) + 1
        if each.adaptive
        else ceil_div(each.kernel, each.stride)
        for each in pool_axes(x.shape, **attrs)
    ]
    return overlaps[0] * overlaps[1] <= 16


_PRODUCT: dict[str, Any] = {"dtypes": ("float16", "bfloat16", "float32"), "supports": _can_multiply}
"""The microkernel is for float32, and float64 goes to BLAS."""
_OPTIONS: dict[str, dict[str, Any]] = {
    "mul": {"strided": True},  # it reads a transposed operand where it lies
    "mul_grad": {"strided": True},
    "conv2d": _PRODUCT,
    "fused_conv2d_add_act": _PRODUCT,
    "fused_gemm_epilogue": _PRODUCT,
    "scaled_dot_product_attention": _PRODUCT,
    "conv2d_grad": {"name": "tuned", "dtypes": ["float32"], "supports": _can_multiply},
    "pool2d_grad": {"name": "tuned", "dtypes": ["float32"], "supports": _can_spread},
}
"""For the tuned kernels that do not take every dtype and shape of their op, or take more."""


@functools.cache
def numba_problem() -> str | None:
    """Why the tuned kernels cannot run, if so. Warns the first time that it is asked."""
    try:
        import numba

        if numba.config.DISABLE_JIT:
            raise RuntimeError("NUMBA_DISABLE_JIT is set")
        from .tuned.runtime.probe import probe

        probe()
    except Exception as error:
        warn_of_loss("Numba cannot be used, so cpu runs its slower reference kernels", error)
        return reason_of(error)
    return None
