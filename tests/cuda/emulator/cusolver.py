"""Stands in for libcusolver, following its documented conventions, and for CuPy's use of it."""

import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np

from .arrays import lifted
from .cublas import DTYPES

solver = SimpleNamespace(on_failure="ignore", fails_on=lambda matrix: False, batches=[])
"""`batches` has the size of each batched call."""

DEVICE_BYTES_PER_MATRIX, HOST_BYTES = 1000, 24
_PARAMS = 77


@contextlib.contextmanager
def errstate(*, linalg):
    solver.on_failure = linalg
    try:
        yield
    finally:
        solver.on_failure = "ignore"


def _eigh(matrices, uplo):
    """The real one's vectors can be far from orthogonal if the rank is low, unless it is 0."""
    values, vectors = np.linalg.eigh(matrices, uplo)
    sizes = np.abs(values)
    ranks = (sizes > 100 * np.finfo(values.dtype).eps * sizes.max(-1, keepdims=True)).sum(-1)
    vectors[(ranks > 0) & (ranks < values.shape[-1] // 2)] *= 1.01
    return values, vectors


def _solving(function):
    def solve(matrix, uplo):
        assert matrix.ndim == 2
        assert np.isfinite(matrix).all()
        if solver.fails_on(matrix) and solver.on_failure == "raise":
            raise np.linalg.LinAlgError("devInfo = 1")
        return function(matrix, uplo)

    return lifted(solve)


linalg = SimpleNamespace(eigh=_solving(_eigh), eigvalsh=_solving(np.linalg.eigvalsh))


def _array(address, dtype, *shape):
    size = np.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address))


def _create(value):
    def create(result):
        ctypes.c_void_p.from_address(result).value = value

    return create


def _buffer_size(*arguments):
    *problem, on_device, on_host, batch = arguments
    assert len(problem) == 11
    ctypes.c_size_t.from_address(on_device).value = DEVICE_BYTES_PER_MATRIX * batch
    ctypes.c_size_t.from_address(on_host).value = HOST_BYTES


def _syev_batched(handle, params, jobz, uplo, n, a_type, a, lda, w_type, w, compute_type, *rest):
    on_device, device_bytes, on_host, host_bytes, info, batch = rest
    dtype, real = np.dtype(DTYPES[a_type]), np.dtype(DTYPES[w_type])
    assert (params, lda, compute_type, real) == (_PARAMS, n, a_type, np.finfo(dtype).dtype)
    assert n * lda * batch < 2**31
    assert device_bytes >= DEVICE_BYTES_PER_MATRIX * batch
    assert host_bytes >= HOST_BYTES
    ctypes.memset(on_device, 0xFF, device_bytes)
    ctypes.memset(on_host, 0xFF, host_bytes)
    solver.batches.append(batch)
    matrices = _array(a, dtype, batch, n, lda).swapaxes(1, 2)
    assert np.isfinite(matrices).all()
    _array(info, np.int32, batch)[:] = [solver.fails_on(matrix) for matrix in matrices]
    _array(w, real, batch, n)[:], vectors = _eigh(matrices, "LU"[uplo])
    matrices[:] = vectors if jobz else np.nan


library = SimpleNamespace(
    cusolverDnCreate=_create(1),
    cusolverDnCreateParams=_create(_PARAMS),
    cusolverDnSetStream=lambda handle, stream: None,
    cusolverDnXsyevBatched_bufferSize=_buffer_size,
    cusolverDnXsyevBatched=_syev_batched,
)


def install(cupy, backend):
    """Put the stand-in where `backend`, the emulator's copy of kernels/cuda, looks for cuSOLVER."""
    cupy.linalg = linalg
    backend.runtime.cusolver.library = lambda: library
