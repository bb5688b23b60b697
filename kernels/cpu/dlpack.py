"""Host memory from other libraries, through DLPack and without a copy."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.kernels.common import materialized
from placeops.registry import as_dtype

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost (pinned)
_UINT, _BFLOAT = 1, 4


class _TensorHeader(ctypes.Structure):
    """A DLTensor, as far as its dtype."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Exported:
    """A capsule in the form that `np.from_dlpack` takes."""

    __slots__ = ("capsule",)
    capsule: Any

    def __dlpack__(self, /, **_: Any) -> Any:
        return self.capsule


def is_host_producer(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _HOST_DEVICES


def from_capsule(capsule: Any) -> NDArray[Any]:
    """The array in an unversioned DLPack capsule. bfloat16, which NumPy refuses, comes as bits."""
    exported = _Exported()
    exported.capsule = capsule
    try:
        return np.from_dlpack(exported)
    except (BufferError, RuntimeError):  # the capsule has not been consumed
        header = _TensorHeader.from_address(_capsule_pointer(capsule, b"dltensor"))
        if (header.code, header.bits) != (_BFLOAT, 16):
            raise
    header.code = _UINT
    return np.from_dlpack(exported).view(as_dtype("bfloat16"))


def from_dlpack(producer: Any) -> NDArray[Any]:
    producer = materialized(producer)
    if "bfloat16" in str(getattr(producer, "dtype", "")):
        return from_capsule(producer.__dlpack__())
    return np.from_dlpack(producer)
