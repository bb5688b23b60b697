"""Where every output and every scratch array comes from."""

from collections.abc import Callable
from typing import TypeAlias

import cupy as cp

from placeops.registry import Array, DType, Shape

Allocate: TypeAlias = Callable[[Shape, DType], Array]


def allocator_for(stream: int) -> Allocate:
    """What allocates for work on this stream of the current device."""
    allocate: Allocate = cp.ndarray
    return allocate
