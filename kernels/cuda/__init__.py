"""NVIDIA GPUs through CuPy. Only this module may be imported without it."""

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray

from placeops.kernels.discovery import kernels_in
from placeops.kernels.loops.fusion import fuse, moves_rows
from placeops.opdefs import PRIMITIVES
from placeops.program import Instruction, Program, Step
from placeops.registry import (
    HALF_DTYPES,
    Array,
    Backend,
    DebugAllocator,
    Kernel,
    Place,
    Shape,
    get_op,
    register_kernel,
)

from .float8 import new_array
from .index_checks import defer_index_checks
from .runtime.availability import describe_gpu, refuse_forked_child

_DLPACK_CUDA = (2, 13)  # kDLCUDA, kDLCUDAManaged


def fuse_loops(program: Program, place: Place) -> Program:
    def joins(call: Instruction, kernel: Kernel) -> bool:
        return kernel.builtin and kernel.name == "default" and moves_rows(call)

    return fuse(program, place, f"{__name__}.primitives:KERNELS.fused_loop", joins)


class CudaBackend(Backend):
    """Queues work on the caller's current stream. Modules that need CuPy load at first use."""

    name = "gpu"
    aliases = ("cuda",)
    allows_threads = True
    passes = (defer_index_checks, fuse_loops)
    prefers_nhwc = True

    @functools.cached_property  # noqa: TID251 (CUDA does not survive a fork anyway)
    def layout_of(self) -> Any:  # type: ignore[override]
        """Reads an array's layout. It prefers CuPy's private flag, which is ten times as fast.

        Every call reads this for every input.
        """
        has_shortcut = hasattr(self.cupy.ndarray, "_c_contiguous")
        contiguous = "_c_contiguous" if has_shortcut else "flags.c_contiguous"
        return operator.attrgetter("shape", "dtype", "data.device_id", contiguous)

    @property
    def cupy(self) -> Any:
        return importlib.import_module("cupy")

    def owns(self, array: Any) -> bool:
        return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))

    def probe(self) -> str:
        refuse_forked_child()
        return describe_gpu()

    def device_count(self) -> int:
        refuse_forked_child()
        return int(self.cupy.cuda.runtime.getDeviceCount())

    def index_of(self, array: Array) -> int:
        return int(array.data.device_id)

    def on_device(self, index: int) -> AbstractContextManager[None]:
        from .runtime.device import on_device

        return on_device(index)

    def from_numpy(self, array: NDArray[Any], index: int) -> Array:
        from .runtime.transfer import upload

        return upload(array, index)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        self.probe()
        from .runtime.transfer import download

        return download(array)

    def adopt(self, foreign: Any) -> Array | None:
        kind, index = getattr(foreign, "__dlpack_device__", lambda: (None, 0))()
        is_dlpack = kind in _DLPACK_CUDA
        if not (is_dlpack or hasattr(foreign, "__cuda_array_interface__")):
            return None
        self.probe()
        from .runtime.foreign_arrays import from_cuda_array_interface, from_dlpack

        return from_dlpack(foreign, index) if is_dlpack else from_cuda_array_interface(foreign)

    def contiguous(self, array: Array) -> Array:
        from .runtime.transfer import contiguous

        return contiguous(array)

    def synchronize(self, index: int) -> None:
        from .runtime.transfer import synchronize

        synchronize(index)

    def lasting_memory(self, index: int) -> AbstractContextManager[None]:
        from .runtime.memory import lasting_memory

        return lasting_memory(index)

    def wrap_kernel(self, kernel: Any, run: Callable[..., Any], index: int) -> Callable[..., Any]:
        """Orders a kernel that calls CuPy and keeps its memory alive, as a Schedule does."""
        from .runtime.memory import cupy_on

        if kernel.name == "composite" or (kernel.builtin and kernel.name != "reference"):
            return run

        def wrapped(*inputs: Any) -> Any:
            with cupy_on(index, *filter(self.owns, inputs)):
                return run(*inputs)

        return wrapped

    def compile_program(self, program: Program, steps: Sequence[Step]) -> Sequence[Step]:
        from .graphs.replay import compile_program

        return compile_program(program, steps)

    def strides_of(self, array: Array) -> Shape:
        return tuple(array.strides)

    def strided_view(self, base: Array, shape: Shape, offset: int, strides: Shape) -> Array:
        return new_array(self.cupy, shape, base.dtype, base.data + offset, strides)

    def using_allocator(self, allocator: DebugAllocator) -> AbstractContextManager[None]:
        from .runtime.memory import using_allocator

        return using_allocator(allocator)

    def register_kernels(self) -> None:
        for package, name in (("reference", "reference"), ("fused", "default")):
            for op, kernel in kernels_in(f"{__name__}.{package}"):
                register = functools.partial(register_kernel, op, device=self.name, name=name)
                # Tensor cores take attention's weights in 16 bits.
                rounded = HALF_DTYPES if op.name.startswith("scaled_dot_product_attention") else ()
                register(dtypes=[x for x in op.dtypes if x not in rounded])(kernel)
                if rounded:
                    register(dtypes=rounded, rounds_intermediates=True)(kernel)
        for name in PRIMITIVES:
            op = get_op(f"placeops::{name}")
            kernel = f"{__name__}.primitives:KERNELS.{name}"
            register_kernel(op, device=self.name, dtypes=op.dtypes)(kernel)
