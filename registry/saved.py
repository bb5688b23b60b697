"""Keeps an array for a backward pass, so that an edit in between gives no wrong gradient."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arrays import locate, to_numpy
from .backends import HOST, Place, get_backend
from .dispatch import run_op
from .dtypes import as_dtype
from .errors import NotFoundError
from .meta import Array

_WHOLE_BYTES = 2**20
_SAMPLES = 4096
"""A larger array is sampled, since reading all of it would take nearly as long as its grad op."""


class Fingerprint(NamedTuple):
    """How to read an array, and the bytes that it held: all, or those of evenly spaced elements."""

    read: Callable[[], NDArray[Any]]
    expected: bytearray

    def matches(self) -> bool:
        return bool(self.expected == _bytes_of(self.read()))  # a memcmp, with no copy


def fingerprint(array: Array, *, may_download: bool) -> Fingerprint | None:
    """None if the array is not in host memory, and may not be read from its device."""
    host = get_backend(HOST.device).adopt(array)
    if host is None and not may_download:
        return None
    read = functools.partial(to_numpy, array) if host is None else lambda: host
    return Fingerprint(read, bytearray(_bytes_of(read())))


def device_copy(array: Array, named: Place | None) -> Array | None:
    """A copy by the device's own cast. None on the host, or if no such kernel takes the call."""
    place = locate(array, named) or HOST
    if place == HOST:
        return None
    try:
        return run_op("placeops::cast", array, dtype=as_dtype(array.dtype).name, place=place)
    except NotFoundError:
        return None


def _bytes_of(array: NDArray[Any]) -> memoryview:
    if not array.flags.c_contiguous:  # it may be so with its axes in their order in memory
        array = array.transpose(np.argsort(array.strides)[::-1])
    if array.nbytes > _WHOLE_BYTES:
        array = (array.ravel() if array.flags.c_contiguous else array.flat)[:: _step(array.size)]
    return array.ravel().view(np.uint8).data


@functools.lru_cache(maxsize=256)
def _step(size: int) -> int:
    """It shares no factor with any axis, so the samples fall on every column in turn."""
    return next(step for step in range(size // _SAMPLES, 0, -1) if math.gcd(step, size) == 1)
