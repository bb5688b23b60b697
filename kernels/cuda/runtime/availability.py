"""Tells why this process cannot use a GPU, such as a missing driver, and what to do about it."""

import functools
import importlib
import os
import re
from typing import Any

from placeops.registry import BackendUnavailableError, forget_plans, reason_of

_OLDEST_CUPY = 14
_INITIALIZATION_ERROR, _INSUFFICIENT_DRIVER, _NO_DEVICE = 3, 35, 100
_INSTALL = (
    "In a clone of placeops, run `pip install '.[cuda13]'`, or '.[cuda12]' with a driver "
    "older than 580; never both."
)
_FORKED = (
    "A process that was forked after its parent started CUDA cannot use a GPU. Start it with "
    "multiprocessing's 'spawn' method, or fork before the first use of a GPU."
)

_pid = os.getpid()
_started_in: int | None = None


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


def is_forked_child() -> bool:
    """Was this process forked from one in which we had started CUDA?"""
    return _started_in not in (None, _pid)


def refuse_forked_child() -> None:
    if is_forked_child():
        raise BackendUnavailableError(_FORKED)


def _after_fork() -> None:
    global _pid
    _pid = os.getpid()
    if is_forked_child():
        forget_plans()  # a call that has a plan checks nothing


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _device_names(runtime: Any) -> list[str]:
    global _started_in
    try:
        count = runtime.getDeviceCount()
        names = [runtime.getDeviceProperties(index)["name"].decode() for index in range(count)]
    except runtime.CUDARuntimeError as error:
        if error.status == _INITIALIZATION_ERROR:  # another library started CUDA before a fork
            raise BackendUnavailableError(f"CUDA does not initialize. {_FORKED}") from error
        if error.status == _INSUFFICIENT_DRIVER:
            version = runtime.driverGetVersion()
            raise BackendUnavailableError(
                f"The NVIDIA driver supports only CUDA {version // 1000}.{version % 1000 // 10}. "
                "Update it, or install the CuPy build for that version."
                if version
                else "No NVIDIA driver is installed. The gpu place needs one, and an NVIDIA GPU."
            ) from error
        if error.status != _NO_DEVICE:
            raise
        names = []
    if not names:
        raise BackendUnavailableError(
            "The NVIDIA driver sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        )
    _started_in = _pid
    return names


def _too_old(names: list[str]) -> list[str]:
    """Returns a sentence for each GPU that NVRTC cannot compile for."""
    from .compiler import architecture
    from .device import compute_capability

    problems = []
    for index, name in enumerate(names):
        try:
            architecture(compute_capability(index))
        except BackendUnavailableError as error:
            problems.append(f"gpu:{index} is a {name}. {error}")
    return problems


def _has_headers() -> bool:
    """Looks for the CUDA headers, as CuPy does before it compiles one of its own kernels."""
    pathfinder = importlib.import_module("cuda.pathfinder")
    return pathfinder.find_nvidia_header_directory("cudart") is not None


@functools.cache
def describe_gpu() -> str:
    cupy = _cupy()
    names = _device_names(cupy.cuda.runtime)
    try:
        major, minor = cupy.cuda.nvrtc.getVersion()
    except Exception as error:
        raise BackendUnavailableError(
            f"NVRTC, the CUDA compiler, does not load. {_INSTALL} ({reason_of(error)})"
        ) from error
    problems = _too_old(names)
    if len(problems) == len(names):
        raise BackendUnavailableError(problems[0])
    if not _has_headers():
        problems.append(
            "The CUDA headers are missing, so whatever needs CuPy's own kernels will fail, such as "
            f"a strided input or a reference kernel. {_INSTALL}"
        )
    summary = f"{names[0]}, CuPy {cupy.__version__}, NVRTC {major}.{minor}"
    return "; ".join([summary, *(each.removesuffix(".") for each in problems)])
