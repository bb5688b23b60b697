"""A back end from a compiler: memory, a compiler and a launcher give every op."""

import contextlib
import functools
import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from placeops.opdefs import PRIMITIVES
from placeops.program import Instruction, Program
from placeops.registry import (
    DTYPES,
    Backend,
    Context,
    DebugAllocator,
    InvalidArgumentError,
    Kernel,
    Place,
    ScopedValue,
    Shape,
    TensorMeta,
    available_cores,
    delay_fork,
    get_backend,
    get_op,
    listed,
    real_dtype,
    register_kernel,
    require,
    unknown_name,
)

from .cache import cache_folder, cached
from .calls import FUSED
from .dialects import Dialect
from .fusion import fuse
from .listing import Generated
from .plan import Launch
from .primitives import c_source, check_indices, compile_error, plan_call

_BYTE = np.dtype(np.uint8)
_debug_allocator = ScopedValue[DebugAllocator]()


class DeviceArray:
    """A contiguous array, `offset` bytes into a `buffer` that its back end's `allocate` made.

    The offset is 0 but for the checker's arrays, which lie between guard bands.
    """

    __slots__ = ("__weakref__", "backend", "buffer", "dtype", "offset", "shape")

    def __init__(self, backend: Backend, buffer: Any, meta: TensorMeta, offset: int = 0) -> None:
        self.backend, self.buffer, self.offset = backend, buffer, offset
        self.shape, self.dtype = meta.shape, meta.dtype

    def __repr__(self) -> str:
        return f"DeviceArray({self.shape}, {self.dtype}, on {self.backend.name})"

    def _stays_on_the_device(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgumentError(f"{self!r} is in device memory; copy it with placeops.to_numpy.")

    __array__ = __reduce__ = __bool__ = _stays_on_the_device


def _fuse_loops(program: Program, place: Place) -> Program:
    """A kernel that the device's own author registered is always called as it is."""

    def joins(_: Instruction, kernel: Kernel) -> bool:
        return isinstance(kernel.function, Generated) or kernel.function is _reshape

    return fuse(program, place, _FUSED_KERNEL, joins)


class CompilerBackend(Backend):
    """A device whose kernels placeops writes. A subclass has a `name`, a `dialect` and five calls.

    Those take effect in the order in which they are made. A buffer is any object, and is dropped
    once nothing needs it, perhaps while a launch that uses it is still queued.
    """

    dialect: Dialect
    dtypes: Collection[str] | None = frozenset(DTYPES)
    passes: Sequence[Callable[[Any, Place], Any]] = (_fuse_loops,)
    declared_errors: Mapping[str, Mapping[str, Any]] = MappingProxyType({})
    """Keywords of `register_kernel` for a generated primitive, as in {"exp": {"rtol": 1e-4}}."""
    _text = b""
    """That of the files of the subclass and its bases, as they were imported."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        with contextlib.suppress(OSError, TypeError):  # a class that was typed in has no file
            cls._text += Path(inspect.getfile(cls)).read_bytes()

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """A buffer of `size` bytes, at least 1, aligned to 8. Raises MemoryError if it cannot."""

    @abstractmethod
    def copy_in(self, buffer: Any, data: NDArray[np.uint8]) -> None:
        """Copy bytes to the start of a buffer. `data` may change once this returns."""

    @abstractmethod
    def copy_out(self, buffer: Any, data: NDArray[np.uint8]) -> None:
        """Fill `data` from the start of a buffer, after the launches that write it."""

    @abstractmethod
    def compile(self, source: str) -> bytes:
        """The binary of a source that has the one kernel `run`, or raise with the compiler's log.

        It is cached on disk, for this `probe()` and this text of the subclass's files.
        So `probe()` must name all else that changes a binary, such as a variable's flags.
        """

    @abstractmethod
    def launch(self, binary: bytes, buffers: Sequence[Any], groups: int) -> None:
        """Run the kernel on these buffers for each group, in any order or all at once."""

    def cores(self) -> int:
        """How many groups can run at once. Results repeat as long as this stays the same."""
        return available_cores()

    def empty(self, meta: TensorMeta) -> DeviceArray:
        """For a kernel of your own: an uninitialized array, such as `ctx.outputs` describes."""
        if allocator := _debug_allocator.get():
            with _debug_allocator.bind(None):  # it takes its own memory from here
                guarded: DeviceArray = allocator.empty(meta.shape, meta.dtype)
            return guarded
        return DeviceArray(self, _allocate(self, meta.size * meta.dtype.itemsize), meta)

    def owns(self, array: Any) -> bool:
        return type(array) is DeviceArray and array.backend is self

    def from_numpy(self, array: NDArray[Any], index: int) -> DeviceArray:
        require(
            not index, "a CompilerBackend is one device; register one for each, by its own name."
        )
        buffer = _allocate(self, array.nbytes)
        if array.size:
            self.copy_in(buffer, array.reshape(-1).view(_BYTE))
        return DeviceArray(self, buffer, TensorMeta.of(array))

    def to_numpy(self, array: DeviceArray) -> NDArray[Any]:
        data = np.empty(array.offset + math.prod(array.shape) * array.dtype.itemsize, _BYTE)
        if data.size:
            self.copy_out(array.buffer, data)
        return data[array.offset :].view(array.dtype).reshape(array.shape)

    def synchronize(self, index: int) -> None:
        self.to_numpy(self.from_numpy(np.zeros(1, _BYTE), index))

    def strided_view(
        self, base: DeviceArray, shape: Shape, offset: int, strides: Shape
    ) -> DeviceArray | None:
        packed = tuple(base.dtype.itemsize * math.prod(shape[k + 1 :]) for k in range(len(shape)))
        meta, start = TensorMeta(shape, base.dtype), base.offset + offset
        return DeviceArray(self, base.buffer, meta, start) if strides == packed else None

    def using_allocator(self, allocator: DebugAllocator) -> AbstractContextManager[Any]:
        return _debug_allocator.bind(allocator)

    def register_kernels(self) -> None:
        """Call this first, if you override it. Your kernels for the same ops then win."""
        is_dialect = isinstance(getattr(self, "dialect", None), Dialect)
        require(is_dialect, f"{type(self).__name__} needs a dialect, such as placeops.loops.C.")
        for name in self.declared_errors:
            require(name in PRIMITIVES, unknown_name("primitive", name, PRIMITIVES))
        for name in (*PRIMITIVES, "eigvalsh"):
            op = get_op(f"placeops::{name}")
            register = register_kernel(
                op,
                device=self.name,
                dtypes=op.dtypes,
                name="generated",
                priority=-1,
                **self.declared_errors.get(name, {}),
            )
            register(_reshape if name == "reshape" else Generated(name, _stage, _sources))


def _backend_of(place: Place) -> CompilerBackend:
    return cast(CompilerBackend, get_backend(place.device))


def _reshape(ctx: Context, x: DeviceArray, **_: Any) -> DeviceArray:
    return DeviceArray(x.backend, x.buffer, ctx.outputs, x.offset)


def _sources(op: str, place: Place, inputs: Any, outputs: Any, attrs: Any) -> list[str]:
    backend = _backend_of(place)
    plan = plan_call(
        op, inputs, [x for x in outputs if x], attrs, _dialect(backend), backend.cores()
    )
    return [c_source(each.form, _dialect(backend)) for each in plan.launches]


def _stage(op: str, ctx: Context, /, *metas: Any, **attrs: Any) -> Callable[..., Any]:
    backend, inputs = _backend_of(ctx.place), metas[0] if op == "concat" else metas
    outputs = [*ctx.outputs] if isinstance(ctx.outputs, tuple) else [ctx.outputs]
    if op == "eigvalsh":  # which finds the values even if they are not wanted
        outputs[0] = TensorMeta(inputs[0].shape[:-1], real_dtype(inputs[0].dtype))
    wanted = [x for x in outputs if x]
    plan = plan_call(op, inputs, wanted, attrs, _dialect(backend), backend.cores())
    made = [*wanted, *(TensorMeta((size,), _BYTE) for size in plan.scratch)]
    ops = listed(dict.fromkeys(x.op for x in attrs["loop"].nodes)) if op == FUSED else op
    launches = [_bind(backend, ops, each) for each in plan.launches]

    def run(*given: Any) -> Any:
        check_indices(op, inputs, attrs, lambda: backend.to_numpy(given[1]))
        arrays = [*(given[0] if op == "concat" else given), *map(backend.empty, made)]
        for launch in launches:
            launch(arrays)
        results = iter(arrays[len(inputs) :])
        return tuple(x and next(results) for x in outputs) if outputs[1:] else next(results)

    return run


_FUSED_KERNEL = Generated(FUSED, _stage, _sources)


def _bind(
    backend: CompilerBackend, ops: str, launch: Launch
) -> Callable[[Sequence[DeviceArray]], None]:
    form, groups, words, numbers = launch
    binary = _binary(backend, ops, form)

    def run(arrays: Sequence[DeviceArray]) -> None:
        own = [arrays[k] for k in numbers]
        table = _table(backend, words, *[x.offset for x in own])
        try:
            backend.launch(binary, [*[x.buffer for x in own], table], groups)
        except Exception as error:
            error.add_note(f"{backend.name} was launching a kernel for {ops}.")
            raise

    return run


@functools.lru_cache(maxsize=1024)
def _table(backend: CompilerBackend, words: Shape, *offsets: int) -> Any:
    """A launch's last buffer: the other buffers' offsets, and then its sizes and strides."""
    return backend.from_numpy(np.array([*offsets, *words], np.int64), 0).buffer


def _allocate(backend: CompilerBackend, size: int) -> Any:
    with contextlib.suppress(MemoryError):
        return backend.allocate(max(size, 1))
    _table.cache_clear()  # the only memory that is kept for later
    return backend.allocate(max(size, 1))


@functools.cache
def _dialect(backend: CompilerBackend) -> Dialect:
    stores_float64 = backend.dtypes is None or "float64" in backend.dtypes
    return backend.dialect if stores_float64 else replace(backend.dialect, has_fast_float64=False)


@functools.cache
def _identity(backend: CompilerBackend) -> tuple[str | None, bytes]:
    """What a binary may depend on, besides its source."""
    return backend.probe(), backend._text


@functools.cache
def _binary(backend: CompilerBackend, ops: str, form: Any) -> bytes:
    source = c_source(form, _dialect(backend))

    def build() -> bytes:
        try:
            binary = backend.compile(source)
        except Exception as error:
            raise compile_error(ops, backend.name, source, error) from error
        require(
            isinstance(binary, bytes) and binary, f"{backend.name}'s compile must return bytes."
        )
        return binary

    with delay_fork():
        return cached(cache_folder() / backend.name, (source, _identity(backend)), build)
