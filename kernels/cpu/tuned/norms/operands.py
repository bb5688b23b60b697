"""What the norms share outside their loops: operands, outputs and scratch."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from placeops.registry import Array, DType, TensorMeta, compute_dtype

from ..runtime.jit import CALLEE
from ..runtime.memory import allocator
from ..vector.simd import LANES


@numba.njit(**CALLEE)
def scratch_row(length: int, dtype: Any) -> Any:
    """It starts on a cache line, and has room for a vector past its end."""
    block = np.empty(length + 2 * LANES, dtype)
    start = -np.intp(block.ctypes.data) % 64 // block.itemsize
    return block[start : start + length]


def widened(vector: Array, absent: float, length: int, dtype: DType) -> Array:
    """A scale or bias, which may be None, in the dtype of the arithmetic."""
    wide = compute_dtype(dtype)
    return np.full(length, absent, wide) if vector is None else vector.astype(wide, copy=False)


def filling_first(outputs: Sequence[TensorMeta], launch: Callable[..., Any]) -> Callable[..., Any]:
    """`memory.filling` for an op with several outputs, of which only the first is wanted."""
    new_out, others = allocator(outputs[0], outputs[0].dtype), (None,) * (len(outputs) - 1)

    def run(*inputs: Array) -> tuple[Array, ...]:
        out = new_out()
        launch(*inputs, out)
        return out, *others

    vars(run)["into"] = launch
    return run
