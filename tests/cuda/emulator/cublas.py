"""Stands in for the calls into cuBLAS, following its documented conventions."""

import ctypes

import numpy as np

from placeops.registry import as_dtype, compute_dtype

DATA_TYPES = {
    "CUDA_R_32F": (0, "float32"),
    "CUDA_R_64F": (1, "float64"),
    "CUDA_R_16F": (2, "float16"),
    "CUDA_C_32F": (4, "complex64"),
    "CUDA_C_64F": (5, "complex128"),
    "CUDA_R_16BF": (14, "bfloat16"),
}


def _column_major(address, dtype, rows, columns, leading):
    assert leading >= rows
    size = ((columns - 1) * leading + rows) * dtype.itemsize
    memory = (ctypes.c_char * size).from_address(address)
    return np.ndarray(
        (rows, columns), dtype, memory, strides=(dtype.itemsize, leading * dtype.itemsize)
    )


class Cublas:
    CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C = 0, 1, 2
    CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F = 68, 70
    CUBLAS_DEFAULT_MATH, CUBLAS_GEMM_DEFAULT = 0, -1
    mode = 3  # TF32, as another user of the handle may have left it

    def getMathMode(self, handle):
        return self.mode

    def setMathMode(self, handle, mode):
        self.mode = mode

    def gemmEx(
        self,
        handle,
        op_a,
        op_b,
        m,
        n,
        k,
        alpha,
        a,
        a_type,
        lda,
        b,
        b_type,
        ldb,
        beta,
        c,
        c_type,
        ldc,
        precision,
        algorithm,
    ):
        assert a_type == b_type == c_type
        assert self.mode == 16, "neither TF32 nor 16-bit partial sums"
        dtype = as_dtype(dict(DATA_TYPES.values())[a_type])
        wide = compute_dtype(dtype)
        assert precision == (70 if wide.char in "dD" else 68)
        assert [_column_major(each, wide, 1, 1, 1).item() for each in (alpha, beta)] == [1, 0]

        def operand(address, operation, rows, columns, leading):
            if operation == self.CUBLAS_OP_N:
                return _column_major(address, dtype, rows, columns, leading).astype(wide)
            stored = _column_major(address, dtype, columns, rows, leading).astype(wide)
            return stored.T if operation == self.CUBLAS_OP_T else stored.conj().T

        with np.errstate(all="ignore"):
            _column_major(c, dtype, m, n, ldc)[...] = operand(a, op_a, m, k, lda) @ operand(
                b, op_b, k, n, ldb
            )

    def gemmStridedBatchedEx(
        self,
        handle,
        op_a,
        op_b,
        m,
        n,
        k,
        alpha,
        a,
        a_type,
        lda,
        a_stride,
        b,
        b_type,
        ldb,
        b_stride,
        beta,
        c,
        c_type,
        ldc,
        c_stride,
        batch,
        precision,
        algorithm,
    ):
        size = as_dtype(dict(DATA_TYPES.values())[a_type]).itemsize
        for at in range(0, batch * size, size):
            first, second = (a + at * a_stride, a_type, lda), (b + at * b_stride, b_type, ldb)
            result = (c + at * c_stride, c_type, ldc)
            self.gemmEx(
                handle,
                op_a,
                op_b,
                m,
                n,
                k,
                alpha,
                *first,
                *second,
                beta,
                *result,
                precision,
                algorithm,
            )


def install(cupy, backend):
    """Put the stand-in where `backend`, the emulator's copy of kernels/cuda, looks for cuBLAS."""
    cupy.cuda.cublas = Cublas()
    vars(cupy.cuda.runtime).update({name: code for name, (code, _) in DATA_TYPES.items()})
