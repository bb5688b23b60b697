from typing import Any, NoReturn

from placeops.registry import InvalidArgumentError, TensorMeta

from .memory import Block


class NpuTensor:
    """A contiguous tensor in the NPU's memory. Make one with `to_place` or `placeops.npu.empty`."""

    __slots__ = ("__weakref__", "block", "device", "dtype", "meta", "shape")

    def __init__(self, device: Any, block: Block, meta: TensorMeta) -> None:
        self.device, self.block, self.meta = device, block, meta
        self.shape, self.dtype = meta.shape, meta.dtype

    def __repr__(self) -> str:
        return f"NpuTensor({self.shape}, {self.dtype})"

    def _stays_on_the_device(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgumentError(f"{self!r} is in device memory; copy it with placeops.to_numpy.")

    __array__ = __reduce__ = __bool__ = _stays_on_the_device
