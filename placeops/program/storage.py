"""Where constants are kept: read-only arrays, and a model's large weights in a mapped file.

Kernels read packed copies of weights, and devices their own. The original is still needed for the
next signature or place, but in a file it takes no memory until then. The model's own file would not
do: its tensors are not aligned, and writing over it would crash the process.
"""

import contextlib
import mmap
import os
import tempfile
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from placeops.registry import Array
from placeops.registry.internal import lock

_MIN_MAPPED_BYTES = 64 * 1024
_SEGMENT_BYTES = 256 * 2**20
_CAN_MAP = hasattr(mmap, "MADV_DONTNEED") and hasattr(os, "pwrite")


class _Segment(mmap.mmap):
    """A sparse file with no name, which goes with its last array. Arrays share its descriptor."""

    file: BinaryIO
    address: int
    used: int
    writer: int
    """The id of the process that may append. A forked child shares the file, so it must not."""

    @classmethod
    def create(cls, size: int) -> "_Segment":
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile(buffering=0))
            file.truncate(size)
            segment = cls(file.fileno(), size, access=mmap.ACCESS_READ)
            on_failure.pop_all()
        segment.file, segment.used, segment.writer = file, 0, os.getpid()
        segment.address = np.frombuffer(segment, np.uint8).ctypes.data
        return segment

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()


class WeightStore:
    def __init__(self) -> None:
        self._segment: _Segment | None = None

    def keep(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return a frozen array with these values, mapped from a file if it is large and fits."""
        array = frozen(array)
        if not _CAN_MAP or array.nbytes < _MIN_MAPPED_BYTES or is_mapped(array):
            return array
        try:
            segment, offset = self._reserve(array.nbytes)
            data, written = array.reshape(-1).view(np.uint8).data, 0
            while written < len(data):
                written += os.pwrite(segment.file.fileno(), data[written:], offset + written)
        except OSError:
            return array
        return np.ndarray(array.shape, array.dtype, segment, offset)

    def _reserve(self, size: int) -> tuple[_Segment, int]:
        size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        with lock:
            last = self._segment
            if last is None or last.writer != os.getpid() or last.used + size > len(last):
                last = self._segment = _Segment.create(max(size, _SEGMENT_BYTES))
            last.used += size
            return last, last.used - size


def is_mapped(array: Array) -> bool:
    return type(array) is np.ndarray and isinstance(array.base, _Segment)


def page_out(array: Array) -> None:
    """Give a mapped array's memory back. Whoever reads it later gets it from the file."""
    if is_mapped(array):
        segment = array.base
        with contextlib.suppress(OSError):  # as when the process has locked its pages
            segment.madvise(mmap.MADV_DONTNEED, array.ctypes.data - segment.address, array.nbytes)


def is_frozen(array: NDArray[Any]) -> bool:
    """Whether the array is read-only, and is not a view of memory that can be written."""
    is_alone = array.flags.owndata or isinstance(array.base, bytes | _Segment)
    return is_alone and not array.flags.writeable


def frozen(array: Any) -> NDArray[Any]:
    """Make a contiguous array for which `is_frozen` holds, so that no trace copies it."""
    dense: NDArray[Any] = np.require(array, requirements=("C", "A"))
    if not is_frozen(dense):
        dense = np.require(dense, requirements="O")
        dense.flags.writeable = False
    return dense
