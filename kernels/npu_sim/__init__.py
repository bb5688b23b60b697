"""A simulated NPU: memory of its own, one in-order stream, and a fixed set of primitives.

It has no kernel for any op but the eigensolver. The composites supply the rest.
"""

import math
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray

from placeops.registry import Backend, DebugAllocator, Shape, TensorMeta

from .device import (
    ENGINE_VARIABLE,
    NAME,
    PROFILE_VARIABLE,
    Stream,
    configure,
    current_device,
    current_profile,
    current_stream,
    empty,
    memory_info,
)
from .kernels import register_primitives
from .memory import Block, using_allocator
from .runner import NpuOpRunner
from .tensor import NpuTensor

__all__ = [
    "NpuBackend",
    "NpuOpRunner",
    "NpuTensor",
    "Stream",
    "configure",
    "current_stream",
    "empty",
    "memory_info",
]


class NpuBackend(Backend):
    name = NAME
    aliases = ("npu_sim",)
    allows_threads = True

    @property
    def dtypes(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset(current_profile().dtypes)

    def owns(self, array: Any) -> bool:
        return isinstance(array, NpuTensor)

    def probe(self) -> str:
        return f"{current_device().description}, {current_profile().name} profile"

    def child_environment(self) -> dict[str, str]:
        engine, profile = current_device().engine, current_profile()
        return {ENGINE_VARIABLE: engine.name, PROFILE_VARIABLE: profile.name}

    def from_numpy(self, array: NDArray[Any], index: int) -> NpuTensor:
        tensor = empty(array.shape, array.dtype)
        tensor.device.engine.upload(tensor.block.buffer, array)
        return tensor

    def to_numpy(self, array: NpuTensor) -> NDArray[Any]:
        array.device.require_usable()
        host: NDArray[Any] = array.device.engine.download(array.block.buffer, array.meta)
        return host

    def synchronize(self, index: int) -> None:
        current_stream().synchronize()

    def strided_view(
        self, base: NpuTensor, shape: Shape, offset: int, strides: Shape
    ) -> NpuTensor | None:
        """A tensor is always contiguous and aligned, so only such a view exists."""
        engine, itemsize = base.device.engine, base.dtype.itemsize
        packed = tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        if strides != packed or offset % engine.alignment:
            return None
        size = itemsize * math.prod(shape)
        block = Block(engine.sub_buffer(base.block.buffer, offset, size), size, base.block)
        return NpuTensor(base.device, block, TensorMeta(shape, base.dtype))

    def using_allocator(self, allocator: DebugAllocator) -> AbstractContextManager[None]:
        return using_allocator(allocator)

    def register_kernels(self) -> None:
        register_primitives(self.name)
