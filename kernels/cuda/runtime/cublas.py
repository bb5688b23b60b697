"""libcublas through ctypes, since CuPy's binding refuses to run in a stream capture."""

import ctypes
import functools
import importlib
from collections import defaultdict
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from placeops.registry import BackendUnavailableError, KernelError, reason_of

OPERATIONS = {"N": 0, "T": 1, "C": 2}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
GEMM_DEFAULT = -1
WORKSPACE_ALIGNMENT = 256

_DEFAULT_MATH, _DISALLOW_REDUCED_PRECISION_REDUCTION = 0, 16
_NOT_INITIALIZED, _ALLOC_FAILED = 1, 3


def _gemm_prototype(matrix: list[Any], batch: list[Any]) -> list[Any]:
    sizes = [c_int] * 5  # transa, transb, m, n, k
    return [c_void_p, *sizes, c_void_p, *matrix, *matrix, c_void_p, *matrix, *batch, c_int, c_int]


_MATRIX = [c_void_p, c_int, c_int]  # address, data type, leading dimension
PROTOTYPES = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": _gemm_prototype(_MATRIX, []),
    "cublasGemmBatchedEx": _gemm_prototype(_MATRIX, [c_int]),
    "cublasGemmStridedBatchedEx": _gemm_prototype([*_MATRIX, c_longlong], [c_int]),
}

idle_handles: defaultdict[int, list[int]] = defaultdict(list)
"""Each device's unused handles. A call takes one out while it runs, so threads never share one."""


@functools.cache
def library() -> Any:
    try:
        found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas")
        loaded = ctypes.CDLL(found.abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendUnavailableError(
            "cuBLAS does not load. In a clone of placeops, run `pip install '.[cuda13]'`, or "
            f"'.[cuda12]' with a driver older than 580. ({reason_of(error)})"
        ) from error
    for name, prototype in PROTOTYPES.items():
        getattr(loaded, name).argtypes = prototype
    loaded.cublasGetStatusName.restype = ctypes.c_char_p
    return loaded


def call(name: str, *arguments: int) -> None:
    status = getattr(library(), name)(*arguments)
    if status:
        problem = f"{name} failed with {library().cublasGetStatusName(status).decode()}."
        raise error_for("cuBLAS", problem, status, _ALLOC_FAILED)


def error_for(library_name: str, problem: str, status: int, alloc_failed: int) -> Exception:
    """Returns the exception for a status of cuBLAS or cuSOLVER.

    The two differ only in the status of a failed allocation.
    """
    if status == alloc_failed:
        return MemoryError(problem)
    if status == _NOT_INITIALIZED:
        return BackendUnavailableError(
            f"{problem} The GPU's memory may be full, or the driver too old for this "
            f"{library_name}."
        )
    return KernelError(problem)


def take_handle(device: int) -> int:
    """Returns a handle on the current device, with TF32 and 16-bit partial sums turned off.

    The caller puts it into `idle_handles` afterwards.
    """
    try:
        return idle_handles[device].pop()
    except IndexError:
        created = c_void_p()
    call("cublasCreate_v2", ctypes.addressof(created))
    handle = created.value or 0
    call("cublasSetMathMode", handle, _DEFAULT_MATH | _DISALLOW_REDUCED_PRECISION_REDUCTION)
    return handle
