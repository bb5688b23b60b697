"""A device from a compiler, and the source of the kernels that placeops generates."""

from .kernels.loops.backend import CompilerBackend, DeviceArray
from .kernels.loops.dialects import OPENCL, OPENCL_CPU, C, Dialect
from .kernels.loops.listing import kernel_sources

__all__ = [
    "OPENCL",
    "OPENCL_CPU",
    "C",
    "CompilerBackend",
    "DeviceArray",
    "Dialect",
    "kernel_sources",
]
