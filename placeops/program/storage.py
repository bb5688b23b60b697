"""Where constants are kept on the host: read-only arrays, and a model's large weights in files.

Kernels read packed copies of weights, and devices their own. The original is still needed for the
next signature or place, but in a file it takes no memory until then. The model's own file would not
do: its tensors are not aligned, and writing over it would crash the process.
"""

import ctypes
import functools
import mmap
import os
import tempfile
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.registry import Array, is_inexact

SMALL_SIZE = 4096
"""A constant of so few elements is cheap to hold for each signature."""
_MIN_MAPPED_BYTES = 64 * 1024
_MAX_MAPPINGS = 16384
"""Linux allows a process 65,530, and malloc needs them too."""
_CAN_MAP = hasattr(mmap, "MADV_DONTNEED")

_frozen: weakref.WeakValueDictionary[int, NDArray[Any]] = weakref.WeakValueDictionary()
"""The arrays that nobody can write to, by id. A user's read-only flag is no proof of that."""
_mapped: weakref.WeakValueDictionary[int, NDArray[Any]] = weakref.WeakValueDictionary()
_borrowed: weakref.WeakValueDictionary[int, NDArray[Any]] = weakref.WeakValueDictionary()


def is_frozen(array: Array) -> bool:
    return id(array) in _frozen


def is_mapped(array: Array) -> bool:
    return id(array) in _mapped


def is_borrowed(array: Array) -> bool:
    return id(array) in _borrowed


def borrowed(array: NDArray[Any]) -> NDArray[Any]:
    """Another's contiguous memory as a constant. Before each run, see that it has not changed.

    It must never stand in for another constant with the same values. Tables of indices and small
    arrays are shared by value, so those are copied.
    """
    if array.size <= SMALL_SIZE or not is_inexact(array.dtype):
        return frozen(array.copy())
    kept = array.view()
    kept.flags.writeable = False
    _frozen[id(kept)] = _borrowed[id(kept)] = kept
    return kept


def frozen(array: Any) -> NDArray[Any]:
    """Take over a new array as a contiguous constant, which no trace needs to copy."""
    if not is_frozen(array):
        array = np.require(array, requirements=("C", "A", "O", "E"))
        array.flags.writeable = False
        _frozen[id(array)] = array
    constant: NDArray[Any] = array
    return constant


def mapped(array: NDArray[Any]) -> NDArray[Any]:
    """As `frozen`, but a large array goes into a file of its own, if there is room."""
    is_large = array.nbytes >= _MIN_MAPPED_BYTES and not is_borrowed(array)
    if not (_CAN_MAP and is_large and len(_mapped) < _MAX_MAPPINGS) or is_mapped(array):
        return frozen(array)
    try:
        mapping = _Mapping(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    except OSError:
        return frozen(array)
    kept: NDArray[Any] = np.ndarray(array.shape, array.dtype, np.asarray(mapping))
    _frozen[id(kept)] = _mapped[id(kept)] = kept
    return kept


def page_out(array: Array) -> None:
    """Give a mapped array's memory back. Whoever reads it later gets it from the file."""
    if is_mapped(array):  # a process that has locked its pages keeps them
        _libc().madvise(array.ctypes.data, array.nbytes, mmap.MADV_DONTNEED)


class _Mapping:
    """Bytes in a file with no name, which the system deletes when no process maps it any more.

    Python's own `mmap` would hold a descriptor for each.
    """

    def __init__(self, data: memoryview) -> None:
        libc, size = _libc(), len(data)
        with tempfile.TemporaryFile() as file:
            file.write(data)
            file.flush()
            address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # A callback in C, which no Ctrl-C can stop.
        self._unmap = weakref.ref(self, functools.partial(libc.munmap, address, size))
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1"}


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, span = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = *span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = *span, ctypes.py_object  # the weak reference, which it ignores
    libc.madvise.argtypes = *span, ctypes.c_int
    return libc
