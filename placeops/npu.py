"""The simulated NPU's own interface: its tensors, stream, instructions and settings."""

from .kernels.npu_sim import (
    NpuOpRunner,
    NpuTensor,
    Stream,
    configure,
    current_stream,
    empty,
    memory_info,
)

__all__ = [
    "NpuOpRunner",
    "NpuTensor",
    "Stream",
    "configure",
    "current_stream",
    "empty",
    "memory_info",
]
