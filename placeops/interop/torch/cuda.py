"""Makes CuPy work as one of torch's own ops would: on its device, stream and memory pool."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from placeops.registry import get_backend

_LEGACY_DEFAULT_STREAM = 1


class _StreamHandle:
    def __init__(self, handle: int) -> None:
        # torch's default stream is 0, which CuPy can be set to read as the per-thread one.
        self.handle = handle or _LEGACY_DEFAULT_STREAM

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@contextlib.contextmanager
def sharing_with_torch(device: torch.device) -> Iterator[Any]:
    """Gives CuPy, set up for this thread.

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
    """torch gives each of its graphs a private pool."""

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
        return cuda.MemoryPointer(cuda.UnownedMemory(block.data_ptr(), size, block, index), 0)
