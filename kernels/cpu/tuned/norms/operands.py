"""The norms' optional scale and bias."""

import numpy as np

from placeops.registry import Array, DType, TensorMeta, compute_dtype


def are_ready(dtype: DType, *vectors: TensorMeta | None) -> bool:
    """Are they all given in the dtype of the arithmetic, so that NumPy need not make any?"""
    wide = compute_dtype(dtype)
    return all(each and each.dtype == wide for each in vectors)


def affine_or_default(vector: Array, absent: float, length: int, dtype: DType) -> Array:
    """A scale or bias, which may be None, in the dtype of the arithmetic."""
    wide = compute_dtype(dtype)
    return np.full(length, absent, wide) if vector is None else vector.astype(wide, copy=False)
