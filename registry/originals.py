"""The host's own copy of integers that the running call has moved to a device.

With it a kernel can check indices and need not wait for the device. It counts only while that call
runs, since afterwards the caller may change either array.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from .backends import HOST, Place
from .meta import Array
from .scoped import ScopedValue

_pairs = ScopedValue[list[tuple[Array, Array]]]()


def host_original(array: Array) -> Array | None:
    """The NumPy integers of which the running call made this copy on a device, or None."""
    found = (host for pairs in _pairs.all() for copy, host in pairs or () if copy is array)
    return next(found, None)


def host_integers(arrays: Sequence[object], place: Place) -> list[int]:
    """The positions of those whose copies on a place would have an original."""
    found = (k for k, x in enumerate(arrays) if type(x) is np.ndarray and x.dtype.kind in "iub")
    return [] if place == HOST else list(found)


def with_originals(pairs: Iterable[tuple[Array, Array]]) -> AbstractContextManager[object]:
    """A block in which each copy has its original. Call it in the `with` statement itself."""
    return _pairs.bind(list(pairs))
