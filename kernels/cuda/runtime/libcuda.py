"""The few functions of the CUDA driver that CuPy does not bind."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from cupy.cuda import driver

_INVALID_VALUE, OUT_OF_MEMORY = 1, 2
_POINTER_DEVICE_ORDINAL = 9
_CAPTURE_MODE_RELAXED = 2
_NO_DESTRUCTOR_SYNC = _USER_OBJECT_MOVE = 1


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def check(status: int) -> None:
    if status == OUT_OF_MEMORY:
        raise MemoryError("the GPU has no room for the CUDA driver's own data.")
    driver.check_status(status)


def retain_primary_context(index: int) -> int:
    """Returns a device's context. Unlike cudaSetDevice, it does not make the device current."""
    device, context = c_int(), c_void_p()
    check(_library().cuDeviceGet(byref(device), index))
    check(_library().cuDevicePrimaryCtxRetain(byref(context), device))
    return context.value or 0


def device_of_address(address: int) -> int | None:
    """Returns the index of the address's device, or None for memory that CUDA does not know."""
    index = c_int()
    get = _library().cuPointerGetAttribute
    status = get(byref(index), _POINTER_DEVICE_ORDINAL, c_uint64(address))
    if status == _INVALID_VALUE:
        return None
    check(status)
    return index.value


def capture_info(stream: int) -> tuple[int, int, int]:
    """Returns the stream's capture status and, if that is active, the capture's id and graph."""
    status, number, graph = c_int(), c_uint64(), c_void_p()
    get = _library().cuStreamGetCaptureInfo_v2
    check(get(c_void_p(stream), byref(status), byref(number), byref(graph), None, None))
    return status.value, number.value, graph.value or 0


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Lets this thread make the calls that would otherwise invalidate a strict capture."""
    mode, exchange = c_int(_CAPTURE_MODE_RELAXED), _library().cuThreadExchangeStreamCaptureMode
    check(exchange(byref(mode)))
    try:
        yield
    finally:
        check(exchange(byref(mode)))


def call_when_destroyed(graph: int, function: Any, argument: int) -> None:
    """Have CUDA call a C function once the graph, its executables and their launches are gone."""
    token = c_void_p()
    create = _library().cuUserObjectCreate
    check(create(byref(token), c_void_p(argument), function, 1, _NO_DESTRUCTOR_SYNC))
    check(_library().cuGraphRetainUserObject(c_void_p(graph), token, 1, _USER_OBJECT_MOVE))
