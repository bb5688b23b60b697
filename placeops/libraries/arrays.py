"""NumPy, CuPy, torch and JAX behind one interface. None is imported until an array is made."""

import contextlib
import importlib
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from placeops.registry import (
    Array,
    DebugAllocator,
    InvalidArgumentError,
    Shape,
    as_dtype,
    get_backend,
    is_ml_float,
)
from placeops.registry.internal import brief

Named: TypeAlias = Mapping[str, Array]
Pullback: TypeAlias = Callable[[Named], Sequence[Array]]


@dataclass(frozen=True)
class Library(ABC):
    """An array library on one kind of device."""

    kind: str | None = None
    """The kind of device, such as "cuda". None is the library's default."""
    index: int = 0
    name: ClassVar[str]
    array_type: ClassVar[str]
    has_views: ClassVar[bool] = True

    def __str__(self) -> str:
        return ":".join(str(part) for part in (self.name, self.kind, self.index) if part)

    @property
    def module(self) -> Any:
        return importlib.import_module(self.name)

    @classmethod
    def is_array(cls, value: Any) -> bool:
        return isinstance(value, getattr(sys.modules.get(cls.name), cls.array_type, ()))

    @classmethod
    def of(cls, array: Array) -> "Library":
        """This library, on the device that holds the array."""
        return cls()

    def owns(self, value: Any) -> bool:
        """Is the value one of this library's arrays, on any device of this kind?"""
        return self.is_array(value)

    def on_host(self) -> "Library":
        return self

    def device_count(self) -> int:
        return 1

    def describe(self) -> str:
        return f"{self.name} {self.module.__version__}"

    @abstractmethod
    def from_numpy(self, array: NDArray[Any]) -> Array:
        """Copies a NumPy array to the device, keeping its dtype."""

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]:
        """Copies an array to the host."""

    def contiguous(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else array.copy(order="C")

    def strided_view(self, base: Array, shape: Shape, offset: int, strides: Shape) -> Array | None:
        """A view of a flat array, with offset and strides in bytes; None if there are no views."""
        return None

    def strides_of(self, array: Array) -> Shape:
        """The array's strides, in any unit."""
        return tuple(array.strides)

    def address_of(self, array: Array) -> int:
        """The address of the array's first element, for a C function."""
        raise InvalidArgumentError(f"a C function cannot take {self.name} arrays; use NumPy's.")

    def synchronize(self) -> None:  # noqa: B027 - most wait at a copy to the host
        pass

    def using_allocator(self, allocator: DebugAllocator) -> AbstractContextManager[None] | None:
        """As `Backend.using_allocator`."""
        return None

    def count_elements(self, function: Callable[[Named], Named], arrays: Named) -> int:
        """How many elements the function makes in this library, outside NumPy's memory."""
        function(arrays)
        return 0

    def with_64_bits(self) -> AbstractContextManager[Any]:
        """A block in which float64 and int64 stay what they are."""
        return contextlib.nullcontext()

    def with_any_shapes(self) -> AbstractContextManager[Any]:
        """A block in which a compiled function stays compiled, however many shapes it has had."""
        return contextlib.nullcontext()

    def compiled(self, function: Callable[[Named], Named]) -> Callable[[Named], Named]:
        """The function, compiled if that is quicker over many shapes.

        It may then round less often.
        """
        return function

    def vjp(
        self, function: Callable[..., Named], primals: Sequence[Array]
    ) -> tuple[Named, Pullback, set[str]]:
        """Runs it under autograd: the outputs, their pullback, and the tracked outputs' names."""
        raise InvalidArgumentError(f"{self.name} has no autograd; use torch or JAX arrays.")


class NumPy(Library):
    name, array_type = "numpy", "ndarray"

    def from_numpy(self, array: NDArray[Any]) -> Array:
        return array.copy()

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.array(array, as_dtype(array.dtype), order="C")

    def strided_view(self, base: Array, shape: Shape, offset: int, strides: Shape) -> Array:
        return np.ndarray(shape, base.dtype, base, offset, strides)

    def address_of(self, array: Array) -> int:
        return int(array.ctypes.data)

    def using_allocator(self, allocator: DebugAllocator) -> AbstractContextManager[None] | None:
        return allocator.in_numpy()


class CuPy(Library):
    name, array_type = "cupy", "ndarray"

    @classmethod
    def of(cls, array: Array) -> Library:
        return cls("cuda", array.device.id)

    def on_host(self) -> Library:
        return NumPy()

    def device_count(self) -> int:
        return int(self.module.cuda.runtime.getDeviceCount())

    def from_numpy(self, array: NDArray[Any]) -> Array:
        with self.module.cuda.Device(self.index):
            return self.module.array(array, order="C", blocking=True)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.get())

    def strided_view(self, base: Array, shape: Shape, offset: int, strides: Shape) -> Array:
        with base.device:
            return self.module.ndarray(shape, base.dtype, base.data + offset, strides)

    def address_of(self, array: Array) -> int:
        return int(array.data.ptr)

    def using_allocator(self, allocator: DebugAllocator) -> AbstractContextManager[None] | None:
        return get_backend("gpu").using_allocator(allocator)

    def count_elements(self, function: Callable[[Named], Named], arrays: Named) -> int:
        cuda, sizes = self.module.cuda, list[int]()
        allocate = cuda.get_allocator()

        def counted(size: int) -> Any:
            sizes.append(size)
            return allocate(size)

        with cuda.using_allocator(counted):
            function(arrays)
        return sum(sizes) // 8


def tensor_sharing(torch: Any, array: NDArray[Any]) -> Array:
    """A tensor on the array's own memory, or on a copy if torch cannot describe that memory."""
    flags = array.flags
    if not flags.carray and not (flags.behaved and min(array.strides) > 0):
        array = array.copy()  # torch has neither negative strides nor read-only tensors
    try:
        return torch.from_numpy(array)
    except TypeError:
        if not is_ml_float(array.dtype):
            raise
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    # Not a view, which could not be edited in place once an autograd.Function has returned it.
    out = torch.empty(0, dtype=getattr(torch, array.dtype.name), device="cpu")
    return out.set_(bits.untyped_storage(), 0, bits.shape, bits.stride())


class Torch(Library):
    name, array_type = "torch", "Tensor"

    @classmethod
    def of(cls, array: Array) -> Library:
        return cls(None if array.is_cpu else array.device.type, array.device.index or 0)

    @property
    def _device(self) -> str:
        return "cpu" if self.kind in (None, "cpu") else f"{self.kind}:{self.index}"

    def owns(self, value: Any) -> bool:
        is_dense = self.is_array(value) and value.layout == self.module.strided
        return is_dense and value.device.type == (self.kind or "cpu")

    def on_host(self) -> Library:
        return Torch()

    def device_count(self) -> int:
        return int(self.module.get_device_module(self.kind or "cpu").device_count())

    def describe(self) -> str:
        gpu = f", {self.module.cuda.get_device_name(self.index)}" if self.kind == "cuda" else ""
        return super().describe() + gpu

    def from_numpy(self, array: NDArray[Any]) -> Array:
        torch = self.module
        if array.dtype == bool:  # as bytes, since torch would make 1 of a guard band's
            return self.from_numpy(array.view(np.uint8)).view(torch.bool)
        shared = tensor_sharing(torch, array)
        # Into torch's own memory, whose alignment a kernel may count on.
        return torch.empty(array.shape, dtype=shared.dtype, device=self._device).copy_(shared)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        if array.dtype == self.module.bool:
            return self.to_numpy(array.view(self.module.uint8)).view(bool)
        host = np.empty(array.shape, as_dtype(array.dtype))
        tensor_sharing(self.module, host).copy_(array.detach())
        return host

    def contiguous(self, array: Array) -> Array:
        return array.resolve_conj().resolve_neg().contiguous()

    def strided_view(self, base: Array, shape: Shape, offset: int, strides: Shape) -> Array:
        size = base.element_size()
        return base.as_strided(shape, [each // size for each in strides], offset // size)

    def strides_of(self, array: Array) -> Shape:
        return tuple(array.stride())

    def address_of(self, array: Array) -> int:
        return int(array.data_ptr())

    def synchronize(self) -> None:
        self.module.get_device_module(self.kind or "cpu").synchronize(self._device)

    def using_allocator(self, allocator: DebugAllocator) -> AbstractContextManager[None] | None:
        from .torch_modes import IS_RECENT, Allocating

        return Allocating(allocator, self.owns) if IS_RECENT else None

    def with_any_shapes(self) -> AbstractContextManager[Any]:
        from .torch_modes import without_recompile_limit

        return without_recompile_limit()

    def count_elements(self, function: Callable[[Named], Named], arrays: Named) -> int:
        from .torch_modes import Counting

        with Counting() as mode:
            function(arrays)
        return int(mode.elements + 2048 * mode.calls)  # an op's overhead bounds a recurrent net

    def vjp(
        self, function: Callable[..., Named], primals: Sequence[Array]
    ) -> tuple[Named, Pullback, set[str]]:
        torch = self.module
        with torch.enable_grad():
            outputs = function(*(each.requires_grad_() for each in primals))
        tracked = {name for name, x in outputs.items() if getattr(x, "requires_grad", False)}

        def pullback(cotangents: Named) -> Sequence[Array]:
            pairs = [(outputs[name], x) for name, x in cotangents.items() if name in tracked]
            if not pairs:
                return [torch.zeros_like(each) for each in primals]
            ends, starts = zip(*pairs, strict=True)
            return list(torch.autograd.grad(ends, primals, starts, materialize_grads=True))

        return outputs, pullback, tracked


class Jax(Library):
    name, array_type, has_views = "jax", "Array", False

    @classmethod
    def is_array(cls, value: Any) -> bool:
        return super().is_array(value) and isinstance(value.dtype, np.dtype)  # not a PRNG key

    @classmethod
    def of(cls, array: Array) -> Library:
        jax = cls().module
        if isinstance(array, jax.core.Tracer):  # under jit, grad or vmap it has no device
            return cls(jax.default_backend())
        device = min(array.devices(), key=lambda each: each.id)
        return cls(device.platform, cls(device.platform)._devices().index(device))

    def _devices(self) -> list[Any]:
        return list(self.module.local_devices(backend=self.kind))

    def owns(self, value: Any) -> bool:
        return self.is_array(value) and self.of(value).kind == self._devices()[0].platform

    def on_host(self) -> Library:
        return Jax("cpu")

    def device_count(self) -> int:
        return len(self._devices())

    def describe(self) -> str:
        return f"{super().describe()}, {self._devices()[self.index].device_kind}"

    def from_numpy(self, array: NDArray[Any]) -> Array:
        with self.with_64_bits():  # or JAX would narrow it without a word
            return self.module.device_put(array.copy(), self._devices()[self.index])

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.array(array)

    def contiguous(self, array: Array) -> Array:
        return array

    def strides_of(self, array: Array) -> Shape:
        return tuple(range(array.ndim, 0, -1))

    def synchronize(self) -> None:
        self.module.block_until_ready(self.module.live_arrays(self._devices()[0].platform))

    def count_elements(self, function: Callable[[Named], Named], arrays: Named) -> int:
        jax = self.module

        def count(jaxpr: Any) -> int:
            own = sum(getattr(x.aval, "size", 0) for each in jaxpr.eqns for x in each.outvars)
            inner = (getattr(x, "jaxpr", x) for each in jaxpr.eqns for x in each.params.values())
            return own + sum(count(each) for each in inner if hasattr(each, "eqns"))

        with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return count(jax.make_jaxpr(function)(arrays).jaxpr)
        return super().count_elements(function, arrays)

    def with_64_bits(self) -> AbstractContextManager[Any]:
        block: AbstractContextManager[Any] = self.module.enable_x64(True)
        return block

    def compiled(self, function: Callable[[Named], Named]) -> Callable[[Named], Named]:
        # Run eagerly, each primitive would be compiled for each shape.
        jitted, errors = self.module.jit(function), self.module.errors

        def run(arrays: Named) -> Named:
            with contextlib.suppress(errors.JAXTypeError, errors.JAXIndexError):  # it reads values
                return dict(jitted(arrays))
            return function(arrays)

        return run

    def vjp(
        self, function: Callable[..., Named], primals: Sequence[Array]
    ) -> tuple[Named, Pullback, set[str]]:
        jax, order = self.module, list[str]()

        def differentiable(*arrays: Array) -> tuple[Named, Named]:
            outputs = function(*arrays)
            order.extend(outputs)  # JAX sorts a dict
            inexact = (
                name for name, x in outputs.items() if jax.dtypes.issubdtype(x.dtype, np.inexact)
            )
            return {name: outputs[name] for name in inexact}, outputs

        tracked, pull, outputs = jax.vjp(differentiable, *primals, has_aux=True)

        def pullback(cotangents: Named) -> Sequence[Array]:
            zeros = {name: np.zeros(x.shape, x.dtype) for name, x in tracked.items()}
            return list(pull(zeros | dict(cotangents)))

        return {name: outputs[name] for name in order}, pullback, set(tracked)


_LIBRARIES: dict[str, type[Library]] = {each.name: each for each in (NumPy, CuPy, Torch, Jax)}


def library_of(value: Any) -> Library | None:
    """The library and device of an array, or None for any other object."""
    return next((each.of(value) for each in _LIBRARIES.values() if each.is_array(value)), None)


def parse_library(text: str) -> Library:
    """The library for a name such as "jax", "torch:cuda" or "torch:cuda:1"."""
    pattern = rf"({'|'.join(_LIBRARIES)})(?::([a-z]+))?(?::([0-9]{{1,9}}))?"
    match = re.fullmatch(pattern, text) if isinstance(text, str) else None
    if match is None or (match[1], match[2] or "cpu") in (("numpy", "cuda"), ("numpy", "gpu")):
        raise InvalidArgumentError(
            f"arrays must be 'numpy', 'cupy', 'torch' or 'jax', with an optional device as in "
            f"'torch:cuda' or 'torch:cuda:1'; got {brief(text)}."
        )
    return _LIBRARIES[match[1]](match[2], int(match[3] or 0))
