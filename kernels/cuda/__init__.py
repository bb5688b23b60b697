"""NVIDIA GPUs through CuPy. Only this module may be imported without it."""

import importlib
import sys
from typing import Any

from numpy.typing import NDArray

from placeops.kernels.discovery import kernels_in
from placeops.opdefs import PRIMITIVES
from placeops.registry import Array, Backend, get_op, register_kernel

from .availability import describe_gpu
from .borrowed import borrow, release_finished

_DLPACK_CUDA = (2, 13)  # kDLCUDA, kDLCUDAManaged


class CudaBackend(Backend):
    """Work is queued on the caller's current stream, and only `to_numpy` waits for it."""

    name = "gpu"
    aliases = ("cuda",)

    @property
    def cupy(self) -> Any:
        return importlib.import_module("cupy")

    def owns(self, array: Any) -> bool:
        return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))

    def probe(self) -> str:
        return describe_gpu()

    def device_count(self) -> int:
        return int(self.cupy.cuda.runtime.getDeviceCount())

    def index_of(self, array: Array) -> int:
        return int(array.device.id)

    def from_numpy(self, array: NDArray[Any], index: int) -> Array:
        with self.cupy.cuda.Device(index):
            return self.cupy.asarray(array)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        with array.device:
            host: NDArray[Any] = array.get()
        release_finished()
        return host

    def adopt(self, foreign: Any) -> Array | None:
        kind, index = getattr(foreign, "__dlpack_device__", lambda: (None, 0))()
        if kind not in _DLPACK_CUDA:
            return None
        self.probe()
        return borrow(self.cupy, foreign, index)

    def contiguous(self, array: Array) -> Array:
        if array.flags.c_contiguous:
            return array
        with array.device:
            return array.copy(order="C")

    def synchronize(self, index: int) -> None:
        with self.cupy.cuda.Device(index):
            self.cupy.cuda.get_current_stream().synchronize()
        release_finished()

    def register_kernels(self) -> None:
        for package, name in (("reference", "reference"), ("fused", "default")):
            for op, kernel in kernels_in(f"{__name__}.{package}"):
                register_kernel(op.name, device=self.name, dtypes=op.dtypes, name=name)(kernel)
        for name in PRIMITIVES:
            register = register_kernel(name, device=self.name, dtypes=get_op(name).dtypes)
            register(f"{__name__}.primitives:KERNELS.{name}")
