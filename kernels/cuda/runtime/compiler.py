"""Compiles sources with NVRTC, keeps the binaries on disk, and loads them.

CuPy's own path would flush subnormals to zero, and would ask for CUDA headers that we do not use.
"""

import os
from pathlib import Path
from typing import Any

from cupy.cuda import Module, driver, nvrtc

from placeops.kernels.loops.cache import cached
from placeops.registry import BackendUnavailableError, KernelError

from ..sources import Source
from . import libcuda
from .device import compute_capability

OPTIONS = ("--std=c++17", "--device-as-default-execution-space")
"""Without the second, NVRTC 12 and 13.0 refuse a generic lambda, as a host function."""


def architecture(capability: int) -> str:
    """Returns NVRTC's target for a GPU. An unknown GPU gets PTX, which the driver compiles."""
    older = [each for each in nvrtc.getSupportedArchs() if each <= capability]
    if not older:
        raise BackendUnavailableError(
            f"NVRTC {nvrtc.getVersion()[0]} cannot compile for this GPU (sm_{capability}). "
            "In a clone of placeops, uninstall cupy-cuda13x and run `pip install '.[cuda12]'`."
        )
    return f"sm_{capability}" if capability in older else f"compute_{max(older)}"


def run_nvrtc(text: str, target: str, *options: str) -> tuple[bytes, bytes, str]:
    """Returns the binary (with the last byte, which CuPy cuts off), the PTX and the log."""
    program = nvrtc.createProgram(text, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*OPTIONS, f"-arch={target}", *options])
        ptx = nvrtc.getPTX(program)
        binary = nvrtc.getCUBIN(program) if target.startswith("sm_") else ptx
        return binary + b"\0", ptx, nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise KernelError(f"NVRTC failed for {target}.\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def binary_for(source: Source, capability: int) -> bytes:
    """Compiles a source, or reads its binary from CuPy's cache folder."""
    text, target = source.text(), architecture(capability)
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))
    key = text, target, OPTIONS, nvrtc.getVersion()
    return cached(folder, key, lambda: run_nvrtc(text, target)[0])


_modules: dict[tuple[Source, int], Any] = {}
"""A module is never unloaded, since a CUDA graph may hold its kernel after the plan is gone."""


def _load(source: Source, device: int) -> Any:
    module, binary = Module(), binary_for(source, compute_capability(device))
    try:
        module.load(binary)
    except driver.CUDADriverError as error:
        libcuda.check(error.status)  # which makes a MemoryError of a full GPU
        raise
    return module


def load_kernel(source: Source, name: str, device: int) -> Any:
    """Returns the kernel as a CuPy Function on the device, which must be current."""
    if (source, device) not in _modules:
        _modules.setdefault((source, device), _load(source, device))  # another thread may be first
    return _modules[source, device].get_function(name)
