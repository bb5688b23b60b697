"""Copies between the host and a GPU, and the packing of a strided array.

CuPy's `get` and `copy` call cudaSetDevice, which `on_device` could undo only by creating a context
on the thread's own device. So they are not used here.
"""

from typing import Any

import cupy as cp
import numpy as np
from cupy.cuda import get_current_stream, runtime
from numpy.typing import NDArray

from placeops.registry import Array, require

from ..float8 import new_array, through_bytes
from .device import on_device
from .foreign_arrays import foreign_arrays, release_finished, wait_for_writes
from .memory import cupy_on
from .stream_capture import capture_on

MAX_STAGED_BYTES = 4 << 20
"""Only an upload of up to this size goes through CuPy's pinned staging memory.

CuPy rounds that memory up to a power of two, and never unpins it.
"""


def _eager_stream(action: str, fix: str) -> int:
    stream: int = get_current_stream().ptr
    require(not capture_on(stream), f"cannot {action} while a CUDA graph is being captured.\n{fix}")
    return stream


def upload(host: NDArray[Any], index: int) -> Array:
    """Copies an array to a GPU. The caller may overwrite `host` as soon as this returns."""
    with cupy_on(index):
        if host.ndim == 0 and capture_on(get_current_stream().ptr):
            return _scalar_in_a_graph(host)
        stream = _eager_stream("copy a host array", "Move it with to_place before the capture.")
        if host.nbytes <= MAX_STAGED_BYTES:
            # CuPy would read a pinned array later, where it lies. It would write a 0-d one with a
            # kernel of its own, which needs the CUDA headers.
            staged = through_bytes(cp.asarray, np.array(host, ndmin=1))
            return staged if host.ndim else staged.reshape(())
        array = new_array(cp, host.shape, host.dtype)
        kind = runtime.memcpyHostToDevice
        runtime.memcpyAsync(array.data.ptr, host.ctypes.data, host.nbytes, kind, stream)
        runtime.streamSynchronize(stream)
        return array


def _scalar_in_a_graph(host: NDArray[Any]) -> Array:
    """Uploads a scalar by memset nodes, which hold its value. A copy would reread the host."""
    array, stream = new_array(cp, (), host.dtype), get_current_stream().ptr
    for offset, byte in enumerate(host.tobytes()):
        runtime.memsetAsync(array.data.ptr + offset, byte, 1, stream)
    return array


def download(array: Array) -> NDArray[Any]:
    with on_device(array.data.device_id):
        if foreign_arrays:
            wait_for_writes([array], get_current_stream().ptr)
        stream = _eager_stream("copy to the host", "Read the result after the graph has run.")
        array, host = contiguous(array), np.empty(array.shape, array.dtype)
        if host.size:
            kind = runtime.memcpyDeviceToHost
            runtime.memcpyAsync(host.ctypes.data, array.data.ptr, host.nbytes, kind, stream)
        runtime.streamSynchronize(stream)
        release_finished()
    return host


def synchronize(index: int) -> None:
    with on_device(index):
        runtime.streamSynchronize(_eager_stream("wait for the GPU", "End the capture first."))
        release_finished()


def contiguous(array: Array) -> Array:
    if array.flags.c_contiguous:
        return array
    with cupy_on(array.data.device_id, array):
        return through_bytes(cp.ascontiguousarray, array)
