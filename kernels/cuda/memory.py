"""Where every output and every scratch array comes from.

That is CuPy's current allocator, so `cupy.cuda.using_allocator` redirects it all. In a stream
capture the graph keeps the memory, unless the allocator has a true `is_capture_safe` attribute.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import cupy as cp
from cupy.cuda import runtime

from placeops.registry import Array, DType, Shape

from .capture import capture_on
from .device import on_device

Allocate: TypeAlias = Callable[[Shape, DType], Array]

_LEGACY_STREAM = runtime.streamLegacy
_eager: Allocate = cp.ndarray


def allocator_for(stream: int) -> Allocate:
    """What allocates for work on this stream, which is the current one."""
    return _captured if stream > _LEGACY_STREAM and runtime.streamIsCapturing(stream) else _eager


def _captured(shape: Shape, dtype: DType) -> Array:
    with _safe_in_a_capture():
        return cp.ndarray(shape, dtype)


@contextlib.contextmanager
def cupy_on(index: int) -> Iterator[None]:
    """For calls of CuPy's own functions: sets the device, and covers their temporaries too."""
    with on_device(index), _safe_in_a_capture():
        yield


def _safe_in_a_capture() -> Any:
    allocator = cp.cuda.get_allocator()
    is_safe = (
        getattr(allocator, "is_capture_safe", False)
        # cudaMallocAsync makes nodes of the graph itself.
        or allocator is cp.cuda.malloc_async
        or isinstance(getattr(allocator, "__self__", None), cp.cuda.MemoryAsyncPool)
    )
    capture = None if is_safe else capture_on(cp.cuda.get_current_stream().ptr)
    return cp.cuda.using_allocator(capture) if capture else contextlib.nullcontext()
