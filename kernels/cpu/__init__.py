"""The host: NumPy arrays, reference kernels in NumPy and tuned kernels in Numba."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.kernels.composite.array_primitives import run_primitive
from placeops.kernels.discovery import kernels_in
from placeops.opdefs import PRIMITIVES
from placeops.opdefs.composed.creation import arange_on_host
from placeops.program import Program, Step
from placeops.registry import (
    Backend,
    Context,
    DebugAllocator,
    Shape,
    Staged,
    get_op,
    register_kernel,
    require,
)

from . import constants
from .arena import with_arena
from .dlpack import from_dlpack, is_host_producer
from .threads import get_num_threads
from .tuned.primitives import fuse_loops
from .tuned.registration import register_tuned
from .tuned.runtime.memory import unpadded


class CpuBackend(Backend):
    name = "cpu"
    allows_threads = True
    prefers_nhwc = True
    passes = (constants.declare_all, fuse_loops)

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
        for name in PRIMITIVES:
            op = get_op(f"placeops::{name}")
            register = register_kernel(op, device=self.name, dtypes=op.dtypes, name="reference")
            register(_reshape if name == "reshape" else functools.partial(_primitive, name))
        op = get_op("placeops::arange")  # whose composite would be traced for each length
        register_kernel(op, device=self.name, dtypes=op.dtypes, name="reference")(arange_on_host)
        register_tuned(self.name)

    def compile_program(self, program: Program, steps: Sequence[Step]) -> Sequence[Step]:
        return with_arena(program, steps)


@Staged
def _reshape(ctx: Context, x: Any, *, shape: Shape) -> Callable[..., Any]:
    """A third of a model's calls may be these, so they run no Python."""
    return operator.methodcaller("reshape", ctx.outputs.shape)


def _primitive(name: str, ctx: Context, /, *inputs: NDArray[Any], **attrs: Any) -> Any:
    return run_primitive(name, ctx.outputs, *inputs, **attrs)
