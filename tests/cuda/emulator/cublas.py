"""Stands in for libcublas, following its documented conventions."""

import ctypes

import numpy as np

from placeops.registry import as_dtype, compute_dtype

DTYPES = {0: "float32", 1: "float64", 2: "float16", 4: "complex64", 5: "complex128", 14: "bfloat16"}
STATUSES = {1: "NOT_INITIALIZED", 3: "ALLOC_FAILED", 13: "EXECUTION_FAILED"}
OP_N, OP_T = 0, 1
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77


def _column_major(address, dtype, rows, columns, leading):
    assert leading >= rows
    size = ((columns - 1) * leading + rows) * dtype.itemsize
    memory = (ctypes.c_char * size).from_address(address)
    return np.ndarray(
        (rows, columns), dtype, memory, strides=(dtype.itemsize, leading * dtype.itemsize)
    )


def _operand(operation, rows, columns, address, data_type, leading):
    dtype = as_dtype(DTYPES[data_type])
    shape = (rows, columns) if operation == OP_N else (columns, rows)
    stored = _column_major(address, dtype, *shape, leading).astype(compute_dtype(dtype))
    return stored if operation == OP_N else stored.T if operation == OP_T else stored.conj().T


def _tf32(x):
    """Cut to 10 bits of mantissa, which is the worst that a tensor core may do."""
    return np.where(np.isnan(x), x, (x.view(np.uint32) & 0xFFFFE000).view(np.float32))


class Cublas:
    def __init__(self):
        self.handles = []
        """Each handle's settings. A handle is its position here, from 1."""
        self.last = None
        """The latest product: its function, m, n, k, batch, and the arguments for A and for B."""

    def cublasGetStatusName(self, status):
        return f"CUBLAS_STATUS_{STATUSES[status]}".encode()

    def cublasCreate_v2(self, result):
        self.handles.append({})
        ctypes.c_void_p.from_address(result).value = len(self.handles)

    def cublasSetMathMode(self, handle, mode):
        self.handles[handle - 1]["mode"] = mode

    def cublasSetStream_v2(self, handle, stream):
        self.handles[handle - 1].update(stream=stream, workspace=None)

    def cublasSetWorkspace_v2(self, handle, address, size):
        assert address % 256 == 0
        self.handles[handle - 1]["workspace"] = address, size

    def cublasGemmEx(self, *arguments):
        head, (a, b, beta, c), tail = self._split(arguments, 3)
        self._products("cublasGemmEx", head, beta, [(a, b, c)], *tail)

    def cublasGemmStridedBatchedEx(self, *arguments):
        head, (a, b, beta, c), (batch, *tail) = self._split(arguments, 4)

        def matrix(at, address, data_type, leading, stride):
            return address + at * stride * as_dtype(DTYPES[data_type]).itemsize, data_type, leading

        matrices = [[matrix(at, *each) for each in (a, b, c)] for at in range(batch)]
        self._products("cublasGemmStridedBatchedEx", head, beta, matrices, *tail)

    def cublasGemmBatchedEx(self, *arguments):
        head, (a, b, beta, c), (batch, *tail) = self._split(arguments, 3)

        def matrix(at, table, data_type, leading):
            address = ctypes.c_uint64.from_address(table + 8 * at).value
            for length in (leading, head[5]):  # k
                assert address % np.gcd(16, length * as_dtype(DTYPES[data_type]).itemsize) == 0
            return address, data_type, leading

        matrices = [[matrix(at, *each) for each in (a, b, c)] for at in range(batch)]
        self._products("cublasGemmBatchedEx", head, beta, matrices, *tail)

    def _split(self, arguments, per_matrix):
        rest = iter(arguments[7:])
        a, b, (beta,), c = (
            tuple(next(rest) for _ in range(count))
            for count in (per_matrix, per_matrix, 1, per_matrix)
        )
        return arguments[:7], (a, b, beta, c), tuple(rest)

    def _products(self, function, head, beta, matrices, precision, algorithm):
        handle, op_a, op_b, m, n, k, alpha = head
        settings = self.handles[handle - 1]
        assert settings["mode"] == 16, "neither TF32 nor 16-bit partial sums"
        assert settings["workspace"], "a captured call would allocate its own"
        assert algorithm == -1
        assert alpha % 16 == beta % 16 == 0
        self.last = function, m, n, k, len(matrices), *matrices[0][:2]
        for a, b, (address, data_type, leading) in matrices:
            dtype = as_dtype(DTYPES[data_type])
            assert a[1] == b[1]
            assert dtype in (operands := as_dtype(DTYPES[a[1]]), compute_dtype(operands))
            wide = compute_dtype(dtype)
            factors = _operand(op_a, m, k, *a), _operand(op_b, k, n, *b)
            if precision == COMPUTE_32F_FAST_TF32:
                assert dtype == operands == "float32"
                factors = map(_tf32, factors)
            else:
                assert precision == (COMPUTE_64F if wide.char in "dD" else COMPUTE_32F)
            scale, kept = (_column_major(each, wide, 1, 1, 1)[0, 0] for each in (alpha, beta))
            result = _column_major(address, dtype, m, n, leading)
            with np.errstate(all="ignore"):
                product = np.matmul(*factors)
                product = product if scale == 1 else scale * product
                result[...] = product + kept * result if kept else product


library = Cublas()


def install(cupy, backend):
    """Put the stand-in where `backend`, the emulator's copy of kernels/cuda, looks for cuBLAS."""
    backend.runtime.cublas.library = lambda: library
