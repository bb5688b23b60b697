"""float8 in CuPy arrays. CuPy neither allocates nor copies it, but it can view bytes as it.

This module does not import CuPy.
"""

from typing import Any

import numpy as np

from placeops.registry import Array, DType, Shape, is_float8

_BYTE = np.dtype(np.uint8)


def new_array(cupy: Any, shape: Shape, dtype: DType, *memory: Any) -> Array:
    """`cupy.ndarray` for any dtype. `memory` is its pointer and its strides, if it has some."""
    if is_float8(dtype):
        return cupy.ndarray(shape, _BYTE, *memory).view(dtype)
    return cupy.ndarray(shape, dtype, *memory)


def through_bytes(copy: Any, array: Array) -> Array:
    """`copy(array)`, for a function of CuPy's that keeps the dtype."""
    if is_float8(array.dtype):
        return copy(array.view(_BYTE)).view(array.dtype)
    return copy(array)


def row_major_copy(array: Array) -> Array:
    """A copy of a CuPy or NumPy array. CuPy's own `copy` may create a context on GPU 0."""
    return through_bytes(lambda x: x.astype(x.dtype, order="C"), array)
