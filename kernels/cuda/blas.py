"""Matrix products by cuBLAS, in exactly the precision that the ops promise.

`cupy.matmul` would turn to TF32 under CUPY_TF32=1, sum some 16-bit products outside cuBLAS, and
let cuBLAS add partial sums in 16 bits.
"""

import cupy as cp
import numpy as np

from placeops.registry import Array, InvalidArgumentError, compute_dtype

_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_LARGEST_SIZE = 2**31 - 1
_DATA_TYPES = {
    "float16": "CUDA_R_16F",
    "bfloat16": "CUDA_R_16BF",
    "float32": "CUDA_R_32F",
    "float64": "CUDA_R_64F",
    "complex64": "CUDA_C_32F",
    "complex128": "CUDA_C_64F",
}


def gemm(a: Array, b: Array, *, adjoint_a: bool = False, adjoint_b: bool = False) -> Array:
    """a @ b for contiguous matrices, or equal batches of them, either one conjugate-transposed."""
    m, k = a.shape[-2:][::-1] if adjoint_a else a.shape[-2:]
    n = b.shape[-2 if adjoint_b else -1]
    shape = (*a.shape[:-2], m, n)
    if a.size == 0 or b.size == 0:
        return cp.zeros(shape, a.dtype)
    batch = a.size // (m * k)
    if max(m, n, k, batch) > _LARGEST_SIZE:
        raise InvalidArgumentError(f"cuBLAS takes sizes below 2**31, got {a.shape} by {b.shape}.")
    out = cp.empty(shape, a.dtype)
    cublas, handle = cp.cuda.cublas, cp.cuda.Device().cublas_handle
    wide = compute_dtype(a.dtype)
    one, zero = np.ones((), wide), np.zeros((), wide)
    element = getattr(cp.cuda.runtime, _DATA_TYPES[a.dtype.name])
    precision = cublas.CUBLAS_COMPUTE_64F if wide.char in "dD" else cublas.CUBLAS_COMPUTE_32F
    adjoint = cublas.CUBLAS_OP_C if wide.kind == "c" else cublas.CUBLAS_OP_T
    operations = [adjoint if flag else cublas.CUBLAS_OP_N for flag in (adjoint_b, adjoint_a)]

    def operand(x: Array) -> list[int]:
        stride = [x.shape[-2] * x.shape[-1]] if batch > 1 else []
        return [x.data.ptr, element, x.shape[-1], *stride]

    # cuBLAS is column-major, so it sees each matrix transposed, and (a b)ᵀ = bᵀ aᵀ.
    arguments = [handle, *operations, n, m, k, one.ctypes.data, *operand(b), *operand(a)]
    arguments += [zero.ctypes.data, *operand(out)]
    mode = cublas.getMathMode(handle)
    cublas.setMathMode(handle, cublas.CUBLAS_DEFAULT_MATH | _DISALLOW_REDUCED_PRECISION_REDUCTION)
    try:
        if batch > 1:
            cublas.gemmStridedBatchedEx(*arguments, batch, precision, cublas.CUBLAS_GEMM_DEFAULT)
        else:
            cublas.gemmEx(*arguments, precision, cublas.CUBLAS_GEMM_DEFAULT)
    finally:
        cublas.setMathMode(handle, mode)
    return out
