"""Host memory from other libraries, through DLPack and without a copy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.kernels.common import materialized
from placeops.kernels.dlpack import relabel_as_bits
from placeops.registry import DTYPES

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost (pinned)
_NUMPY_CODES = (0, 1, 2, 5, 6)  # kDLInt, kDLUInt, kDLFloat, kDLComplex, kDLBool
_NOT_IN_NUMPY = [name for name, each in DTYPES.items() if each.dlpack not in _NUMPY_CODES]


class _Exported:
    """A capsule in the form that `np.from_dlpack` takes."""

    __slots__ = ("capsule",)
    capsule: Any

    def __dlpack__(self, /, **_: Any) -> Any:
        return self.capsule


def is_host_producer(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _HOST_DEVICES


def from_capsule(capsule: Any) -> NDArray[Any]:
    """The array in an unversioned DLPack capsule. A dtype that NumPy refuses comes as bits."""
    exported = _Exported()
    exported.capsule = capsule
    try:
        return np.from_dlpack(exported)
    except (BufferError, RuntimeError):  # the capsule has not been consumed
        if (dtype := relabel_as_bits(capsule, _NOT_IN_NUMPY)) is None:
            raise
    return np.from_dlpack(exported).view(dtype)


def from_dlpack(producer: Any) -> NDArray[Any]:
    producer = materialized(producer)
    label = str(getattr(producer, "dtype", ""))
    if any(name in label for name in _NOT_IN_NUMPY):
        return from_capsule(producer.__dlpack__())
    return np.from_dlpack(producer)
