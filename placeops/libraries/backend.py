"""A back end whose arrays are another library's own, with no wrapper class."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from placeops.registry import Array, Backend, BackendUnavailableError, DebugAllocator, Shape

from .arrays import Library, Torch


class LibraryBackend(Backend):
    """A library as a back end. It is opt-in, since cpu and gpu adopt these arrays by default."""

    def __init__(self, name: str, library: Library) -> None:
        self.name, self.library = name, library

    def _on(self, index: int) -> Library:
        return replace(self.library, index=index)

    def owns(self, array: Any) -> bool:
        return self.library.owns(array)

    def from_numpy(self, array: NDArray[Any], index: int) -> Array:
        return self._on(index).from_numpy(array)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return self.library.to_numpy(array)

    def probe(self) -> str:
        if not self.device_count():
            version = self.library.module.__version__
            raise BackendUnavailableError(
                f"{self.library.name} {version} finds no {self.library.kind} device."
            )
        return self.library.describe()

    def device_count(self) -> int:
        return self.library.device_count()

    def index_of(self, array: Array) -> int:
        return self.library.of(array).index

    def contiguous(self, array: Array) -> Array:
        return self.library.contiguous(array)

    def strides_of(self, array: Array) -> Shape:
        return self.library.strides_of(array)

    def permuted(self, array: Array, axes: Shape) -> Array:
        return array.permute(axes) if isinstance(self.library, Torch) else array.transpose(axes)

    def synchronize(self, index: int) -> None:
        self._on(index).synchronize()

    def strided_view(self, base: Array, shape: Shape, offset: int, strides: Shape) -> Array | None:
        return self.library.strided_view(base, shape, offset, strides)

    def using_allocator(self, allocator: DebugAllocator) -> AbstractContextManager[None] | None:
        return self.library.using_allocator(allocator)
