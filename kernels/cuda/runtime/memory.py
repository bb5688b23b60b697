"""Where every output and every scratch array comes from, and what keeps an input alive.

That is CuPy's current allocator, so `cupy.cuda.using_allocator` redirects it all. In a stream
capture the graph keeps the memory, unless the allocator has a true `is_capture_safe` attribute.
What outlasts a call comes from `lasting_memory`, and any graph that reads it keeps it.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import cupy as cp
from cupy.cuda import runtime

from placeops.registry import Array, DebugAllocator, DType, Shape, as_dtype

from ..float8 import new_array
from . import libcuda
from .availability import is_forked_child
from .device import on_device
from .foreign_arrays import foreign_arrays, record_use, wait_for_writes
from .stream_capture import capture_on, release_destroyed_graphs

Allocate: TypeAlias = Callable[[Shape, DType], Array]

_LEGACY_STREAM = runtime.streamLegacy
eager_allocator: Allocate = functools.partial(new_array, cp)
"""`allocator_for` returns this when the stream is not being captured."""
_lasting: set[int] = set()
"""The address of each block of `lasting_memory`."""


def allocator_for(stream: int) -> Allocate:
    """Returns the allocator for work on this stream, which must be the current one."""
    if stream > _LEGACY_STREAM and runtime.streamIsCapturing(stream):
        return _capture_allocator
    return eager_allocator


@contextlib.contextmanager
def using_allocator(allocator: DebugAllocator) -> Iterator[None]:
    usual = cp.cuda.get_allocator()

    def malloc(size: int) -> Any:
        # `allocator` fills its memory by a copy from the host, which a capture cannot hold.
        if not size or allocator_for(cp.cuda.get_current_stream().ptr) is not eager_allocator:
            return usual(size)
        with cp.cuda.using_allocator(usual):
            return allocator.empty((size,), as_dtype("uint8")).data

    with cp.cuda.using_allocator(malloc):
        yield


@contextlib.contextmanager
def lasting_memory(index: int) -> Iterator[None]:
    """A block in which this thread allocates memory that outlasts any one call, such as a constant.

    If the current stream is being captured, the block runs beside the capture on another stream.
    So it may upload and synchronize, and the graph holds none of its work.
    """
    allocate = functools.partial(_allocate_lasting, cp.cuda.get_allocator())
    with on_device(index), libcuda.relaxed_capture_mode(), cp.cuda.using_allocator(allocate):
        release_destroyed_graphs()
        is_capturing = capture_on(cp.cuda.get_current_stream().ptr)
        with cp.cuda.Stream(non_blocking=True) if is_capturing else contextlib.nullcontext():
            yield


class _LastingBlock:
    """Memory straight from cudaMalloc, which any stream may read.

    A pool would hand a freed block out again at once, in the order of the one stream that allocated
    it. cudaFree first waits for the work on all streams.
    """

    def __init__(self, size: int) -> None:
        self.address, self.device = runtime.malloc(size) if size else 0, runtime.getDevice()
        if size:
            _lasting.add(self.address)
            weakref.finalize(self, _free, self.address, self.device).atexit = False


def _allocate_lasting(usual: Any, size: int) -> Any:
    for is_last_try in (False, True):
        try:
            block = _LastingBlock(size)
            memory = cp.cuda.UnownedMemory(block.address, size, block, block.device)
            return cp.cuda.MemoryPointer(memory, 0)
        except runtime.CUDARuntimeError as error:
            if error.status != libcuda.OUT_OF_MEMORY:
                raise
        if not is_last_try:  # the pools may be caching the GPU's free memory
            gc.collect()
            for pool in (cp.get_default_memory_pool(), getattr(usual, "__self__", usual)):
                getattr(pool, "free_all_blocks", lambda: None)()
    raise MemoryError(f"the GPU has no room for {size:,} more bytes.")


def _free(address: int, device: int) -> None:
    """The garbage collector may call this in the midst of a capture."""
    _lasting.remove(address)
    if not is_forked_child():
        with on_device(device), libcuda.relaxed_capture_mode():
            runtime.free(address)


def record_reads(arrays: Sequence[Array | None], stream: int) -> None:
    """Keep arrays alive for the work that was just queued on this stream, which is the current one.

    There is nothing to do outside a capture while `foreign_arrays` is empty.
    """
    memories = [each.data.mem for each in arrays if each is not None]
    capture = None if allocator_for(stream) is eager_allocator else capture_on(stream)
    if capture:
        # An allocator that knows captures must get its blocks back, to use them again in the graph.
        keeps_all = not _allocator_knows_captures()
        for memory in memories:
            if keeps_all or memory.ptr in _lasting:
                capture.keep_input(memory)
    record_use(memories, stream, capture)


def _capture_allocator(shape: Shape, dtype: DType) -> Array:
    with _safe_in_a_capture():
        return eager_allocator(shape, dtype)


@contextlib.contextmanager
def cupy_on(index: int, *inputs: Array | None) -> Iterator[None]:
    """Wraps calls of CuPy's own functions.

    It makes the device current, and keeps their inputs and temporaries alive as it does ours.
    """
    with on_device(index):
        if foreign_arrays:
            wait_for_writes(inputs, cp.cuda.get_current_stream().ptr)
        with _safe_in_a_capture():
            yield
        if inputs and (
            foreign_arrays or allocator_for(cp.cuda.get_current_stream().ptr) is not eager_allocator
        ):
            record_reads(inputs, cp.cuda.get_current_stream().ptr)


def _allocator_knows_captures() -> bool:
    allocator = cp.cuda.get_allocator()
    return bool(
        getattr(allocator, "is_capture_safe", False)
        # cudaMallocAsync makes nodes of the graph itself.
        or allocator is cp.cuda.malloc_async
        or isinstance(getattr(allocator, "__self__", None), cp.cuda.MemoryAsyncPool)
    )


def _safe_in_a_capture() -> Any:
    capture = None if _allocator_knows_captures() else capture_on(cp.cuda.get_current_stream().ptr)
    if not capture:
        return contextlib.nullcontext()
    return cp.cuda.using_allocator(functools.partial(capture.allocate, cp.cuda.get_allocator()))
