"""Makes CuPy work as one of torch's own ops would: on its device, stream and memory pool."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from placeops.kernels.cuda.float8 import new_array, row_major_copy
from placeops.registry import Array, get_backend

from .call import numpy_dtype, torch_dtype

_LEGACY_DEFAULT_STREAM = 1


class _StreamHandle:
    def __init__(self, handle: int) -> None:
        # torch's default stream is 0, which CuPy can be set to read as the per-thread one.
        self.handle = handle or _LEGACY_DEFAULT_STREAM

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@contextlib.contextmanager
def sharing_with_torch(device: torch.device) -> Iterator[Any]:
    """Yields the cupy module, with this thread on torch's device, stream and allocator.

    One stream orders all reads, writes and reuse of memory, so nothing needs an event or a wait.
    """
    backend: Any = get_backend("gpu")
    cuda = backend.cupy.cuda
    stream = _StreamHandle(torch.cuda.current_stream(device).cuda_stream)
    allocator = _TorchAllocator(cuda, device)
    # The device comes first: CuPy has a current stream for each.
    with (
        backend.on_device(device.index),
        cuda.Stream.from_external(stream),
        cuda.using_allocator(allocator),
    ):
        yield backend.cupy


class _TorchAllocator:
    """Memory from torch's pool. With two pools, each would hoard what the other needs."""

    is_capture_safe = True
    """Safe in a CUDA graph capture, since torch gives each graph a private pool."""

    def __init__(self, cuda: Any, device: torch.device) -> None:
        self.cuda, self.device, self.elsewhere = cuda, device, cuda.get_allocator()

    def __call__(self, size: int) -> Any:
        cuda, index = self.cuda, self.device.index
        if cuda.runtime.getDevice() != index:  # `place` names another GPU, with its own stream
            return self.elsewhere(size)
        try:
            block = torch.empty(size, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error
        return _pointer(cuda, block, index)

    def free_all_blocks(self) -> None:
        """Makes room for memory that must not be in torch's pool, such as a constant."""
        with contextlib.suppress(RuntimeError):  # which torch may refuse in a capture
            torch.cuda.empty_cache()


@functools.cache
def _memory_class(cuda: Any) -> Any:
    class TorchMemory(cuda.UnownedMemory):
        """Unowned memory that exposes its torch storage, which CuPy's own class hides."""

        storage: torch.UntypedStorage

    return TorchMemory


def _pointer(cuda: Any, tensor: torch.Tensor, index: int) -> Any:
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    memory = _memory_class(cuda)(start, storage.nbytes(), storage, index)
    memory.storage = storage
    return cuda.MemoryPointer(memory, tensor.data_ptr() - start if tensor.numel() else 0)


def to_cupy(cupy: Any, tensor: torch.Tensor) -> Array:
    strides = [each * tensor.itemsize for each in tensor.stride()]
    pointer = _pointer(cupy.cuda, tensor, tensor.device.index or 0)
    return new_array(cupy, tensor.shape, numpy_dtype(tensor.dtype), pointer, strides)


def from_cupy(array: Array, device: torch.device) -> torch.Tensor:
    """A tensor on the storage that torch allocated for it. One from elsewhere is copied first."""
    out = torch.empty(
        0 if array.size else array.shape, dtype=torch_dtype(array.dtype), device=device
    )
    if not array.size:
        return out
    if not hasattr(array.data.mem, "storage") or min(array.strides, default=1) <= 0:
        array = row_major_copy(array)
    memory, size = array.data.mem, array.dtype.itemsize
    offset, strides = (array.data.ptr - memory.ptr) // size, [x // size for x in array.strides]
    return out.set_(memory.storage, offset, array.shape, strides)
