"""A back end from a compiler: memory, a compiler and a launcher give every op."""

import contextlib
import functools
import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from placeops.opdefs import PRIMITIVES
from placeops.program import Program
from placeops.registry import (
    DTYPES,
    Backend,
    Context,
    DebugAllocator,
    InvalidArgumentError,
    Place,
    ScopedValue,
    Shape,
    TensorMeta,
    available_cores,
    delay_fork,
    get_op,
    register_kernel,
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


class CompilerBackend(Backend):
    """A device whose kernels placeops writes. A subclass has a `name`, a `dialect` and five calls.

    Those take effect in the order in which they are made. A buffer is any object, and is dropped
    once nothing needs it, perhaps while a launch that uses it is still queued.
    """

    dialect: Dialect
    dtypes: Collection[str] | None = frozenset(DTYPES)

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """A buffer of `size` bytes, which is not 0, aligned to 16. Raises MemoryError if it cannot."""

    @abstractmethod
    def copy_in(self, buffer: Any, data: NDArray[np.uint8]) -> None:
        """Copy bytes to the start of a buffer. `data` may change once this returns."""

    @abstractmethod
    def copy_out(self, buffer: Any, data: NDArray[np.uint8]) -> None:
        """Fill `data` from the start of a buffer, after the launches that write it."""

    @abstractmethod
    def compile(self, source: str) -> bytes:
        """The binary of a source that has the one kernel `run`, or raise with the compiler's log.

        It is cached on disk, for this `probe()` and this text of the subclass's file.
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
        return DeviceArray(self, self.allocate(max(meta.size * meta.dtype.itemsize, 1)), meta)

    def owns(self, array: Any) -> bool:
        return type(array) is DeviceArray and array.backend is self

    def from_numpy(self, array: NDArray[Any], index: int) -> DeviceArray:
        buffer = self.allocate(max(array.nbytes, 1))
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

    @property
    def passes(self) -> Sequence[Callable[[Program, Place], Program]]:  # type: ignore[override]
        """Fuses the generated kernels. One that you registered is always called as it is."""
        own = self._kernels.values()
        return [
            lambda program, place: fuse(
                program, place, self._kernels[FUSED], lambda _, x: x.function in own
            )
        ]

    def register_kernels(self) -> None:
        """Call this first, if you override it. Your kernels for the same ops then win."""
        for name, kernel in self._kernels.items():
            if name != FUSED:
                op = get_op(f"placeops::{name}")
                dtypes = [x for x in op.dtypes if name != "eigvalsh" or x.startswith("float")]
                register = register_kernel(
                    op, device=self.name, dtypes=dtypes, name="generated", priority=-1
                )
                register(kernel)

    @property
    @functools.cache  # noqa: B019 - a back end is never dropped
    def _kernels(self) -> dict[str, Any]:
        def reshape(ctx: Context, x: DeviceArray, **_: Any) -> DeviceArray:
            return DeviceArray(self, x.buffer, ctx.outputs, x.offset)

        ops = (*PRIMITIVES, "eigvalsh", FUSED)
        return {op: Generated(op, self._stage, self._sources) for op in ops} | {"reshape": reshape}

    def _sources(self, op: str, _: Place, inputs: Any, outputs: Any, attrs: Any) -> list[str]:
        plan = plan_call(op, inputs, [x for x in outputs if x], attrs, self.dialect, self.cores())
        return [c_source(each.form, self.dialect) for each in plan.launches]

    def _stage(self, op: str, ctx: Context, /, *inputs: Any, **attrs: Any) -> Callable[..., Any]:
        is_several = isinstance(ctx.outputs, tuple)
        metas, inputs = (
            ctx.outputs if is_several else (ctx.outputs,),
            inputs[0] if op == "concat" else inputs,
        )
        if op == "eigvalsh" and metas[0] is None:  # the solver needs a place for them
            metas = TensorMeta(inputs[0].shape[:-1], inputs[0].dtype), metas[1]
        wanted = [x for x in metas if x]
        plan = plan_call(op, inputs, wanted, attrs, self.dialect, self.cores())
        made = [*wanted, *(TensorMeta((size,), _BYTE) for size in plan.scratch)]
        launches = [self._bind(op, each) for each in plan.launches]

        def run(*given: Any) -> Any:
            arrays = [*(given[0] if op == "concat" else given), *map(self.empty, made)]
            check_indices(op, inputs, attrs, lambda: self.to_numpy(given[1]))
            for launch in launches:
                launch(arrays)
            results = iter(arrays[len(inputs) :])
            return tuple(x and next(results) for x in metas) if is_several else next(results)

        return run

    def _bind(self, op: str, launch: Launch) -> Callable[[Sequence[DeviceArray]], None]:
        form, groups, words, numbers = launch
        binary = self._binary(op, form)

        @functools.lru_cache(maxsize=1)
        def table(*offsets: int) -> Any:
            return self.from_numpy(np.array([*offsets, *words], np.int64), 0).buffer

        def run(arrays: Sequence[DeviceArray]) -> None:
            own = [arrays[k] for k in numbers]
            self.launch(binary, [*(x.buffer for x in own), table(*(x.offset for x in own))], groups)

        return run

    @functools.cache  # noqa: B019
    def _binary(self, op: str, form: Any) -> bytes:
        source, text = c_source(form, self.dialect), b""
        with contextlib.suppress(OSError, TypeError):  # a class that was typed in has no file
            text = Path(inspect.getfile(type(self))).read_bytes()
        key = source, self.probe(), text
        try:
            with delay_fork():
                return cached(cache_folder() / self.name, key, lambda: self.compile(source))
        except Exception as error:
            raise compile_error(f"{op}: {self.name}", source, error) from error
