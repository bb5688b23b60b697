"""eigvalsh and its gradient: our own loops for small matrices, and else LAPACK and BLAS."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.kernels.common import all_zeros, ceil_div, warn_of_loss
from placeops.registry import Array, Context, Staged, StagedCall, TensorMeta, is_complex, real_dtype

from ....reference import eigvalsh as plain
from ....threads import task_count
from ...runtime.memory import allocator
from ...vector.simd import LANES
from .batched_ql import solve
from .gradient import small_grad

_SMALL_GRAD_MAX_N, _HERMITIAN_GRAD_MIN_N = 160, 384


def _batched_is_faster(batch: int, n: int, with_vectors: bool) -> bool:
    """As measured, a block of lanes takes as long as LAPACK does for n / 8 matrices, or n / 32
    without vectors, until its scratch outgrows the cache."""
    return n <= (96 if with_vectors else 256) and batch >= n / (8 if with_vectors else 32)


@functools.cache
def _lapack() -> dict[tuple[str, str], Any]:
    """The private ufuncs behind numpy.linalg.eigh, which itself would widen float32, and raise for
    the whole batch. They give NaN for a matrix on which LAPACK fails."""
    try:
        from numpy.linalg import _umath_linalg

        ufuncs = {
            (name, uplo): getattr(_umath_linalg, f"{name}_{triangle}")
            for name in ("eigvalsh", "eigh")
            for uplo, triangle in (("L", "lo"), ("U", "up"))
        }
        ufuncs["eigh", "L"](np.ones((1, 1), np.float32), signature="f->ff")
    except Exception as error:
        warn_of_loss("NumPy has changed, so eigvalsh is slower on large matrices", error)
        return {}
    return ufuncs


def _with_lapack(ctx: Context, x: TensorMeta, uplo: str, is_test: bool) -> Callable[..., Any]:
    values_only = ctx.outputs.eigenvectors is None
    ufunc = _lapack().get(("eigvalsh" if values_only else "eigh", uplo))
    signature = f"{x.dtype.char}->{real_dtype(x.dtype).char}{'' if values_only else x.dtype.char}"

    def run(x: Array) -> Any:
        if ufunc is None or not np.isfinite(x).all():
            return plain.eigvalsh(ctx, x, uplo=uplo, is_test=is_test)
        with np.errstate(all="ignore"):
            result = ufunc(x, signature=signature)
        return (result, None) if values_only else result

    return run


@Staged
def eigvalsh(ctx: Context, x: TensorMeta, *, uplo: str, is_test: bool) -> StagedCall:
    if x.size == 0:
        return all_zeros(ctx)
    n = x.shape[-1]
    batch = x.size // (n * n)
    if not _batched_is_faster(batch, n, ctx.outputs.eigenvectors is not None):
        return StagedCall(_with_lapack(ctx, x, uplo, is_test))
    tasks = min(task_count(x.size * x.dtype.itemsize * (24 + n)), ceil_div(batch, LANES))
    launch = solve.bind(x.dtype, tasks, n, uplo == "L")
    new_values = allocator(TensorMeta(x.shape[:-1], real_dtype(x.dtype)), x.dtype)
    new_vectors = allocator(ctx.outputs.eigenvectors, x.dtype)

    def run(x: Array) -> Any:
        values, vectors = new_values(), new_vectors()
        launch(x, values, vectors)
        return values, vectors

    return StagedCall(run)


def _hermitian_grad(vectors: Array, values_grad: Array) -> Array:
    """The result is Hermitian, so BLAS need compute only three of its quarters."""
    half, x_grad = vectors.shape[-1] // 2, np.empty_like(vectors)
    with np.errstate(all="ignore"):
        weighted, adjoint = vectors * values_grad[..., None, :], vectors.conj().mT
        np.matmul(weighted[..., half:, :], adjoint, out=x_grad[..., half:, :])
        np.matmul(weighted[..., :half, :], adjoint[..., :half], out=x_grad[..., :half, :half])
    x_grad[..., :half, half:] = x_grad[..., half:, :half].conj().mT
    return x_grad


@Staged
def eigvalsh_grad(
    ctx: Context, eigenvectors: TensorMeta, _: TensorMeta, **attrs: Any
) -> Callable[..., Any]:
    n, dtype = eigenvectors.shape[-1], eigenvectors.dtype
    batch = eigenvectors.size // max(n * n, 1)
    if n >= _HERMITIAN_GRAD_MIN_N:
        return _hermitian_grad
    # BLAS is faster on one matrix, but spreads a batch of small ones badly over its threads.
    if batch <= n // 32 or is_complex(dtype) or n > _SMALL_GRAD_MAX_N:
        return lambda *inputs: plain.eigvalsh_grad(ctx, *inputs, **attrs)
    tasks = min(task_count(max(4, n // 8) * eigenvectors.size * dtype.itemsize), batch)
    launch, new_x_grad = small_grad.bind(dtype, tasks, n), allocator(ctx.outputs, dtype)

    def run(vectors: Array, values_grad: Array) -> Array:
        x_grad = new_x_grad()
        launch(vectors, values_grad, x_grad)
        return x_grad

    return run
