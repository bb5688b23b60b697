from typing import Any

import cupy as cp
import cupyx
import numpy as np

from placeops.registry import Array, real_dtype

from .common import in_float64

_SHIFT, _GAIN, _TINY = 0.0461928, 2.0**24, 2.0**-80
"""They keep cuSOLVER's columns from underflowing; fused/eigvalsh_large.cu says how."""


def _eigh(x: Array, uplo: str, *, with_vectors: bool) -> tuple[Array, Array]:
    """Returns a non-empty batch's eigenvalues, and its vectors or None. CuPy waits for the GPU.

    Matrices go one at a time: given a batch, CuPy switches to a Jacobi solver, whose workspace
    overflows for large batches, and reports one failure code for all.
    """
    n = x.shape[-1]
    batch = x.reshape(-1, n, n)
    lower = cp.tril(batch if uplo == "L" else batch.conj().swapaxes(1, 2))
    lower = cp.where(cp.eye(n, dtype=bool), lower.real, lower)
    # Scaled, so that the solver's squares stay in range.
    peak = cp.maximum(cp.abs(lower.real), cp.abs(lower.imag)).max((1, 2), keepdims=True)
    is_finite = cp.isfinite(lower).all((1, 2), keepdims=True)
    peak = cp.where(is_finite & (peak > 0), peak, cp.ones_like(peak))
    # Complex division goes by way of 1 / peak, which must not be flushed to zero.
    peak = cp.minimum(peak, 0.25 / float(np.finfo(peak.dtype).tiny))
    lower = cp.where(is_finite, lower / peak, cp.zeros_like(peak))
    shift = cp.abs(lower).max((1, 2), keepdims=True) * _SHIFT
    lower = (cp.where(cp.abs(lower) < _TINY, 0, lower) + shift * cp.eye(n)) * _GAIN
    values = cp.full(batch.shape[:2], np.nan, real_dtype(x.dtype))
    vectors = cp.full(batch.shape, np.nan, x.dtype) if with_vectors else None
    with cupyx.errstate(linalg="raise"):  # by default CuPy ignores the failure code
        for k in range(len(batch)):
            try:
                if vectors is None:
                    values[k] = cp.linalg.eigvalsh(lower[k], "L")
                else:
                    values[k], vectors[k] = cp.linalg.eigh(lower[k], "L")
            except np.linalg.LinAlgError:
                continue
    one_or_nan = cp.where(is_finite, cp.ones_like(peak), cp.full_like(peak, np.nan))
    values = values / _GAIN - shift[:, 0]
    values = (values * (peak * one_or_nan)[:, 0]).reshape(x.shape[:-1])
    return values, None if vectors is None else (vectors * one_or_nan).reshape(x.shape)


@in_float64
def eigvalsh(x: Array, *, uplo: str, is_test: bool) -> Any:
    return _eigh(x, uplo, with_vectors=not is_test)


@in_float64
def eigvalsh_grad(eigenvectors: Array, eigenvalues_grad: Array, **_: Any) -> Array:
    return (eigenvectors * eigenvalues_grad[..., None, :]) @ eigenvectors.conj().swapaxes(-1, -2)
