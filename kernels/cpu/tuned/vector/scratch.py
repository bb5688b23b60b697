"""Scratch memory that a task allocates in compiled code."""

from typing import Any

import numba
import numpy as np

from ..runtime.jit import CALLEE
from ..runtime.memory import CACHE_LINE
from .simd import LANES


@numba.njit(**CALLEE)
def scratch_row(length: int, dtype: Any) -> Any:
    """It starts on a cache line, and has room for a vector past its end."""
    block = np.empty(length + 2 * LANES, dtype)
    start = -np.intp(block.ctypes.data) % CACHE_LINE // block.itemsize
    return block[start : start + length]
