"""Gets a dtype through DLPack to a library that lacks it, as unsigned integers of its size."""

import ctypes
from collections.abc import Container
from typing import Any

from placeops.registry import DTYPES, DType, as_dtype

_BY_CODE = {(each.dlpack, each.bits): name for name, each in DTYPES.items()}
_VERSIONED_OFFSET = 32
"""A DLManagedTensorVersioned has its version, context, deleter and flags before the DLTensor."""


class TensorHeader(ctypes.Structure):
    """A DLTensor, as far as its dtype."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def header_of(capsule: Any) -> TensorHeader:
    """The header in a capsule that has not been consumed."""
    if _capsule_name(capsule) == b"dltensor_versioned":
        address = _capsule_pointer(capsule, b"dltensor_versioned") + _VERSIONED_OFFSET
        return TensorHeader.from_address(address)
    return TensorHeader.from_address(_capsule_pointer(capsule, b"dltensor"))


def relabel_as_bits(capsule: Any, dtypes: Container[str]) -> DType | None:
    """If the capsule holds one of these dtypes, labels it as unsigned and returns that dtype."""
    header = header_of(capsule)
    name = _BY_CODE.get((header.code, header.bits))
    if name not in dtypes:
        return None
    header.code = DTYPES["uint8"].dlpack
    return as_dtype(name)
