"""Runs the real CuPy, and so the real place "gpu", on a driver that is a stub.

`install` must come before anything uses CUDA, and cannot be undone, so it needs a new process.
placeops finds a libcuda.so.1 of ours, and CuPy calls CUDA through cuda-bindings. The functions of
both jump to `gpus.py`. All of CuPy's own code runs. Our kernels are compiled by NVRTC and loaded,
and a launch runs the emulator's build of the same source. cuBLAS is the emulator's stand-in, and
CuPy's own kernels do not run.
"""

import atexit
import ctypes
import functools
import inspect
import os
import platform
import shutil
import sys
import threading
import traceback
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from ..emulator import cublas as cublas_stand_in
from ..emulator import driver, modules
from .gpus import H100, V100, CudaError, Gpus

__all__ = ["H100", "V100", "install", "launch_nothing", "problem"]

_NOT_INITIALIZED, _UNKNOWN = 3, 999
_callbacks = []


def problem():
    """Why the stub cannot be used here, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "it needs Linux on x86-64"
    if not shutil.which("g++"):
        return "it needs g++"
    builds = [x for cuda in (12, 13) for x in metadata.distributions(name=f"cupy-cuda{cuda}x")]
    is_recent = any(Version(each.version) >= Version("14.3") for each in builds)
    return None if is_recent else "it needs CuPy 14.3 or later"


@functools.cache
def _library():
    source = Path(__file__).with_name("libcuda.cpp").read_text()
    return ctypes.CDLL(modules.build(source, "-Wl,-soname,libcuda.so.1"))


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


@functools.cache
def _bindings():
    """By name, the addresses of the C functions that cuda-bindings exports to Cython modules."""
    from cuda.bindings import cydriver, cyruntime

    capsule, text = ctypes.py_object, ctypes.c_char_p
    name_of = ctypes.PYFUNCTYPE(text, capsule)(("PyCapsule_GetName", ctypes.pythonapi))
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, capsule, text)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsules = cydriver.__pyx_capi__ | cyruntime.__pyx_capi__
    return {name: get(each, name_of(each)) for name, each in capsules.items()}


def _jump(address, target):
    if _library().redirect(ctypes.c_void_p(address), ctypes.c_void_p(_address(target))):
        raise OSError("cannot write to a function's code")


def _redirect(name, target):
    _jump(_bindings()[name] if name.startswith("cuda") else _address(_library()[name]), target)


def _flag(name):
    return ctypes.c_bool.in_dll(_library(), name)


def _callback(gpus, name, lock):
    method = getattr(gpus, name)
    kinds = [
        ctypes.c_int if each.annotation is int else ctypes.c_size_t
        for each in inspect.signature(method).parameters.values()
    ]

    def call(*arguments):
        if _flag("forked") and name != "cudaGetDeviceCount":  # the runtime remembers that one
            return _NOT_INITIALIZED
        _flag("initialized").value = True
        try:
            with lock:
                gpus.calls[name] += 1
                method(*arguments)
        except CudaError as error:
            return error.args[0]
        except Exception:
            traceback.print_exc()
            return _UNKNOWN
        return 0

    _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(call))
    return _callbacks[-1]


def install(*models):
    """Returns the GPUs: two H100s, or the given models."""
    gpus, lock = Gpus(_library(), models or (H100, H100)), threading.RLock()
    for name, address in _bindings().items():
        if hasattr(_library(), name):
            _jump(address, _library()[name])
    _redirect("cudaGetDevice", _library().get_device)
    for name in vars(Gpus):
        if name.startswith("cu"):
            _redirect(name, _callback(gpus, name, lock))
            # CuPy frees its memory and modules when Python can no longer run a callback.
            atexit.register(_redirect, name, _library().succeed)
    os.register_at_fork(
        after_in_child=lambda: setattr(_flag("forked"), "value", _flag("initialized").value)
    )
    os.environ["CUPY_CACHE_DIR"] = str(Path(_library()._name).parents[1] / "stub_driver")

    from placeops.kernels.cuda.runtime import compiler, cublas

    def binary_for(source, capability, real=compiler.binary_for):
        gpus.compiled.source, gpus.compiled.binary = source, real(source, capability)
        return gpus.compiled.binary

    def enqueue(stream, work):
        with lock:
            gpus.enqueue(stream, work)

    compiler.binary_for = binary_for
    cublas.library = lambda: cublas_stand_in.library
    cublas.call = driver.with_queued_products(cublas.call, enqueue)
    return gpus


def launch_nothing():
    """From now on a launch returns at once, so that what is timed is the host's share."""
    _redirect("cuLaunchKernel", _library().succeed)
    _redirect("cudaGraphLaunch", _library().succeed)
    _redirect("cudaStreamIsCapturing", _library().not_capturing)
