"""The one device: its engine, profile, memory and stream, and what a fork does to it."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any

from placeops.registry import (
    BackendUnavailableError,
    TensorMeta,
    delay_fork,
    is_integer,
    reason_of,
    reload_backend,
    require,
)

from .engine import Engine
from .memory import MemoryInfo, Pool
from .numpy_engine import NumpyEngine
from .profiles import Profile, profile_named
from .tensor import NpuTensor

NAME = "npu"
ENGINES = ("auto", "opencl", "numpy")
ENGINE_VARIABLE = "PLACEOPS_NPU_ENGINE"
PROFILE_VARIABLE = "PLACEOPS_NPU_PROFILE"
_DEFAULT_CAPACITY = 4 * 2**30
_AFTER_FORK = "OpenCL hangs in a process that was forked after it was loaded"


class Stream:
    """The device's queue. Work runs in the order in which it was submitted, from any thread."""

    def __init__(self, device: "Device") -> None:
        self.device = device

    def synchronize(self) -> None:
        self.device.require_usable()
        self.device.engine.finish()


class Device:
    def __init__(self, engine: Engine, why: str) -> None:
        self.engine, self.description = engine, f"{engine.description} ({why})"
        self.pool = Pool(engine, min(_DEFAULT_CAPACITY, engine.memory_bytes))
        self.stream = Stream(self)

    def require_usable(self) -> None:
        if _forked_after_opencl and self.engine.name == "opencl":
            raise BackendUnavailableError(
                f"{_AFTER_FORK}.\n"
                "Start it with 'spawn', or call placeops.npu.configure(engine='numpy')."
            )

    def empty(self, meta: TensorMeta) -> NpuTensor:
        return NpuTensor(self, self.pool.allocate(meta.size * meta.dtype.itemsize), meta)


_device: Device | None = None
_profile: Profile | None = None
_opening = threading.Lock()
_forked_after_opencl = False


@functools.cache
def _opencl_engine() -> Engine:
    from .opencl.driver_cache import guarded_caches
    from .opencl.shutdown import driver_lock

    with driver_lock, guarded_caches() as cache_problem:
        from .opencl.engine import open_engine

        engine = open_engine()
    if cache_problem:
        engine.description += f", compiling in each process because {cache_problem}"
    return engine


def _open(choice: str) -> Device:
    require(
        choice in ENGINES, f"the NPU's engine must be one of {', '.join(ENGINES)}, got {choice!r}."
    )
    if choice == "numpy":
        return Device(NumpyEngine(), "as asked")
    try:
        if _forked_after_opencl:
            raise BackendUnavailableError(_AFTER_FORK)
        return Device(
            _opencl_engine(), "as asked" if choice == "opencl" else "the first that works"
        )
    except (ImportError, BackendUnavailableError) as error:
        missing = isinstance(error, ImportError) and error.name == "pyopencl"
        why = (
            "pyopencl is not installed; it is in the extra 'opencl'"
            if missing
            else reason_of(error)
        )
        if choice == "opencl":
            raise BackendUnavailableError(f"The NPU's OpenCL engine cannot run: {why}") from error
        return Device(NumpyEngine(), why)


def current_device() -> Device:
    global _device
    if _device is None:
        with delay_fork(), _opening:
            _device = _device or _open(os.environ.get(ENGINE_VARIABLE) or "auto")
    _device.require_usable()
    return _device


def current_profile() -> Profile:
    """This opens no device, since the kernels are registered from it."""
    global _profile
    if _profile is None:
        _profile = profile_named(os.environ.get(PROFILE_VARIABLE) or "default")
    return _profile


def configure(
    *, engine: str | None = None, profile: str | None = None, capacity: int | None = None
) -> None:
    """Choose the engine ("auto", "opencl" or "numpy"), the profile, or the capacity in bytes.

    Another engine is another device: older tensors can then only be copied to the host.
    The profile is "default" or "edge", which has no int64, multiplies matrices only in float16 and
    int8, and takes exp, erf and tanh from tables.
    """
    global _device, _profile
    require(
        capacity is None or (is_integer(capacity) and capacity > 0),
        f"the NPU's capacity must be a positive number of bytes, got {capacity!r}.",
    )
    before = _device, _profile
    chosen = _profile if profile is None else profile_named(profile)
    if engine is not None:
        with delay_fork(), _opening:
            opened = _open(engine)
            if _device is None or _device.engine.name != opened.engine.name:
                _device = opened
    _profile = chosen
    if (_device, _profile) != before:
        reload_backend(NAME)
    if capacity is not None:
        current_device().pool.capacity = capacity


def current_stream() -> Stream:
    """The NPU's one queue of work."""
    return current_device().stream


def memory_info() -> MemoryInfo:
    """How many bytes are in use and pooled, and the capacity."""
    return current_device().pool.info()


def empty(shape: Iterable[int], dtype: Any) -> NpuTensor:
    """An uninitialized tensor, such as an output for `NpuOpRunner`."""
    meta = TensorMeta(shape, dtype)
    require(-1 not in meta.shape, f"a tensor needs known sizes, got {meta.shape}.")
    current_profile().require_stored(meta.dtype.name)
    return current_device().empty(meta)


def _after_fork_in_child() -> None:
    global _forked_after_opencl
    _forked_after_opencl = "pyopencl" in sys.modules
    if _device is not None:
        _device.pool.lock = threading.RLock()
    if _forked_after_opencl:  # releasing an OpenCL object could hang, even at exit
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((_device, _opencl_engine)))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
