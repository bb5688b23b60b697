"""Tells which of CuPy, the driver, a GPU and the compiler is missing, and what to do about it."""

import functools
import importlib
import re
from typing import Any

from placeops.registry import BackendUnavailableError, reason_of

_OLDEST_CUPY = 14
_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100
_INSTALL = (
    "In a clone of placeops, run `pip install '.[cuda13]'`, or '.[cuda12]' with a driver "
    "older than 580; never both."
)


def _cupy() -> Any:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        problem = "is not installed" if error.name == "cupy" else f"fails: {reason_of(error)}"
        raise BackendUnavailableError(f"CuPy {problem}. {_INSTALL}") from error
    if int(re.split(r"\D", cupy.__version__)[0]) < _OLDEST_CUPY:
        raise BackendUnavailableError(
            f"CuPy {cupy.__version__} is older than {_OLDEST_CUPY}. {_INSTALL}"
        )
    return cupy


def _require_device(runtime: Any) -> None:
    try:
        status = 0 if runtime.getDeviceCount() else _NO_DEVICE
    except runtime.CUDARuntimeError as error:
        if error.status not in (_INSUFFICIENT_DRIVER, _NO_DEVICE):
            raise
        status = error.status
    if status == _NO_DEVICE:
        raise BackendUnavailableError(
            "The NVIDIA driver sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        )
    if status == _INSUFFICIENT_DRIVER:
        version = runtime.driverGetVersion()
        raise BackendUnavailableError(
            f"The NVIDIA driver supports only CUDA {version // 1000}.{version % 1000 // 10}. "
            "Update it, or install the CuPy build for that version."
            if version
            else "No NVIDIA driver is installed. The gpu place needs one, and an NVIDIA GPU."
        )


@functools.cache
def describe_gpu() -> str:
    cupy = _cupy()
    _require_device(cupy.cuda.runtime)
    try:
        major, minor = cupy.cuda.nvrtc.getVersion()
    except Exception as error:
        raise BackendUnavailableError(
            f"NVRTC, the CUDA compiler, does not load. {_INSTALL} ({reason_of(error)})"
        ) from error
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    return f"{name}, CuPy {cupy.__version__}, NVRTC {major}.{minor}"
