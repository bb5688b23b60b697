"""A simulated NPU: memory of its own, one in-order stream, and a fixed set of primitives.

It has no kernel for any op but the eigensolver. The composites supply the rest.
"""

from typing import Any

from numpy.typing import NDArray

from placeops.registry import Backend

from .device import Stream, configure, current_device, current_stream, empty, memory_info
from .kernels import register_primitives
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
    name = "npu"
    aliases = ("npu_sim",)

    def owns(self, array: Any) -> bool:
        return isinstance(array, NpuTensor)

    def probe(self) -> str:
        return current_device().description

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

    def register_kernels(self) -> None:
        register_primitives(self.name)
