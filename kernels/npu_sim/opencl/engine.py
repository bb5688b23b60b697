"""Finds an OpenCL device that works, and owns its queue."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from placeops.kernels.common import ceil_div
from placeops.registry import (
    BackendUnavailableError,
    OutOfMemoryError,
    TensorMeta,
    reason_of,
    require_host_memory,
)

from ..engine import Buffer, Executable
from .launches import plan, source
from .shutdown import at_exit, driver_lock, exiting

_GROUP_SIZE = 8
"""The work-group size is fixed, because PoCL compiles a kernel again for each new size."""
_LONGEST_QUEUE = 1024
"""The host waits after this many launches, since each one that is queued holds host memory."""


def _call_driver(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the driver under its lock, and raises OutOfMemoryError if the driver runs out.

    That can happen in any call, and pyopencl's own error is no MemoryError.
    """
    try:
        with driver_lock:
            return function(*arguments)
    except cl.Error as error:
        if isinstance(error, cl.MemoryError) or "OUT_OF_HOST_MEMORY" in str(error):
            raise OutOfMemoryError(f"OpenCL is out of memory: {reason_of(error)}") from error
        raise


class OpenClEngine:
    name = "opencl"

    def __init__(self, device: Any) -> None:
        self.description = f"OpenCL engine on {device.name.strip()}"
        self.memory_bytes = int(device.global_mem_size)
        self.alignment = int(device.mem_base_addr_align) // 8
        self._in_host_memory = bool(device.type & cl.device_type.CPU)
        self._context = cl.Context([device])
        self._queue = cl.CommandQueue(self._context)
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-w", *(["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else [])]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            self._program = cl.Program(self._context, source()).build(options)
        self._idle_kernels: dict[str, list[Any]] = {}
        """A kernel object holds its arguments, so it serves one launch at a time. A second is made
        only if a signal handler interrupts a launch."""
        self._launches = 0

    def allocate(self, size: int) -> Buffer:
        flags = cl.mem_flags.READ_WRITE
        if self._in_host_memory:
            require_host_memory(size)
            # Or PoCL would allocate at the first use, and abort the process if it could not.
            flags |= cl.mem_flags.ALLOC_HOST_PTR
        try:
            buffer = _call_driver(cl.Buffer, self._context, flags, size)
            if not self._in_host_memory:  # fail now, while the pool can still free blocks and retry
                undefined = cl.mem_migration_flags.CONTENT_UNDEFINED
                _call_driver(cl.enqueue_migrate_mem_objects, self._queue, [buffer], undefined)
        except cl.Error as error:
            raise MemoryError(reason_of(error)) from error
        return buffer

    def sub_buffer(self, buffer: Buffer, offset: int, size: int) -> Buffer:
        return _call_driver(buffer.get_sub_region, offset, max(size, 1))

    def upload(self, buffer: Buffer, array: NDArray[Any]) -> None:
        if array.size:
            _call_driver(cl.enqueue_copy, self._queue, buffer, array.reshape(-1).view(np.uint8))

    def download(self, buffer: Buffer, meta: TensorMeta) -> NDArray[Any]:
        array = np.empty(meta.size, meta.dtype)
        if array.size:
            _call_driver(cl.enqueue_copy, self._queue, array.view(np.uint8), buffer)
        return array.reshape(meta.shape)

    def launcher(self, name: str, items: int, *scalars: Any) -> Callable[..., None]:
        """Binds a kernel's `items` and `scalars` (NumPy values). The result takes its buffers."""
        idle, size = (
            self._idle_kernels.setdefault(name, []),
            (ceil_div(items, _GROUP_SIZE) * _GROUP_SIZE,),
        )
        packed = [value.tobytes() for value in (np.int64(items), *scalars)]

        def launch(*buffers: Buffer) -> None:
            try:
                kernel = idle.pop()
            except IndexError:
                kernel = cl.Kernel(self._program, name)
                # Or pyopencl would try each possible type in turn, at every launch.
                types = [np.dtype((np.void, len(value))) for value in packed]
                kernel.set_scalar_arg_dtypes([None] * len(buffers) + types)
            kernel(self._queue, size, (_GROUP_SIZE,), *buffers, *packed)
            idle.append(kernel)
            self._launches += 1
            if self._launches % _LONGEST_QUEUE == 0 or exiting.is_set():
                self._queue.finish()

        return functools.partial(_call_driver, launch) if items else lambda *_: None

    def prepare(
        self,
        op: str,
        inputs: Sequence[TensorMeta],
        outputs: Sequence[TensorMeta],
        attrs: Mapping[str, Any],
    ) -> Executable:
        return plan(self, op, inputs, outputs, attrs)

    def finish(self) -> None:
        _call_driver(self._queue.finish)

    def self_test(self) -> None:
        """Runs a test kernel, since some drivers list a device that cannot run anything."""
        meta, buffer = TensorMeta((3,), "float32"), self.allocate(12)
        self.upload(buffer, np.array([1, 4, 9], np.float32))
        self.prepare("sqrt", [meta], [meta], {})(None, buffer, buffer)
        if self.download(buffer, meta).round().tolist() != [1, 2, 3]:
            raise BackendUnavailableError("a test kernel gave wrong values")


def open_engine() -> OpenClEngine:
    failures = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    for platform in platforms:
        try:
            devices = platform.get_devices()
        except cl.Error as error:
            failures.append(f"{platform.name}: {reason_of(error)}")
            continue
        if not devices:
            failures.append(f"{platform.name} is installed, but lists no device")
        for device in devices:
            try:
                engine = OpenClEngine(device)
                engine.self_test()
            except Exception as error:  # a broken driver fails in ways of its own
                failures.append(f"{device.name}: {reason_of(error)}")
            else:
                at_exit(engine.finish)
                return engine
    found = "; ".join(failures) or "there is none; on Debian, install pocl-opencl-icd"
    raise BackendUnavailableError(f"no OpenCL device works: {found}")
