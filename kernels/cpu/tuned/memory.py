"""Allocates outputs where they are cheapest to fill."""

import functools
import math
from collections.abc import Callable

import numpy as np

from placeops.registry import Array, DType, TensorMeta

_CACHE_LINE = 64
_WORTH_ALIGNING = 256 * 1024
_HUGE_PAGE = 2 * 1024 * 1024
_FRESHLY_MAPPED = 28 * 1024 * 1024
"""malloc maps a block of about this size or more anew each time, so its every page faults."""


def _aligned(shape: tuple[int, ...], dtype: DType, alignment: int) -> Array:
    block = np.empty(math.prod(shape) * dtype.itemsize + alignment, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % alignment)


def allocator(meta: TensorMeta | None, dtype: DType) -> Callable[[], Array]:
    """Makes uninitialised outputs, or empty arrays of `dtype` for one that is not wanted.

    Stores that straddle cache lines cost double. NumPy asks for huge pages, but gets them only
    between huge-page boundaries, and the small pages at either end would fault 512 times as often.
    """
    if meta is None:
        return functools.partial(np.empty, 0, dtype)
    size = meta.size * meta.dtype.itemsize
    if size < _WORTH_ALIGNING:
        return functools.partial(np.empty, meta.shape, meta.dtype)
    alignment = _HUGE_PAGE if size >= _FRESHLY_MAPPED else _CACHE_LINE
    return functools.partial(_aligned, meta.shape, meta.dtype, alignment)
