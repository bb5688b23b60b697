"""Finds an OpenCL device that works, and owns its queue."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from placeops.kernels.loops.dialects import Dialect
from placeops.kernels.loops.plan import Launch
from placeops.kernels.loops.primitives import c_source, check_indices, compile_error, plan_call
from placeops.registry import (
    BackendUnavailableError,
    OutOfMemoryError,
    TensorMeta,
    delay_fork,
    reason_of,
    require_host_memory,
)

from ..engine import Buffer, Executable
from .instructions import dialect
from .shutdown import at_exit, driver_lock, exiting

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
        self._options = ["-w", *(["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else [])]
        self._is_wide = self._in_host_memory and bool(device.double_fp_config)
        self._cores = int(device.max_compute_units)
        self._programs: dict[Any, tuple[Any, list[Any]]] = {}
        """Each with its idle kernel objects. One holds its arguments, so it serves one launch at a
        time. A second is made only if a signal handler interrupts a launch."""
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

    def _compile(self, op: str, source: str) -> Any:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            try:
                return cl.Program(self._context, source).build(self._options)
            except cl.RuntimeError as error:
                raise compile_error(op, "the NPU", source, error) from error

    def _bind(self, op: str, language: Dialect, launch: Launch) -> Callable[..., None]:
        """The result takes the buffers of the launch's plan."""
        form, groups, words, numbers = launch
        if form not in self._programs:
            self._programs[form] = self._compile(op, c_source(form, language)), []
        program, idle = self._programs[form]
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        table = cl.Buffer(
            self._context, flags, hostbuf=np.array([0] * len(numbers) + [*words], np.int64)
        )

        def run(buffers: Sequence[Buffer]) -> None:
            try:
                kernel = idle.pop()
            except IndexError:
                kernel = cl.Kernel(program, "run")
                # Or pyopencl would try each possible type in turn, at every launch.
                kernel.set_scalar_arg_dtypes([None] * (len(numbers) + 1))
            kernel(self._queue, (groups,), (1,), *[buffers[k] for k in numbers], table)
            idle.append(kernel)
            self._launches += 1
            if self._launches % _LONGEST_QUEUE == 0 or exiting.is_set():
                self._queue.finish()

        return run

    def prepare(
        self,
        op: str,
        inputs: Sequence[TensorMeta],
        outputs: Sequence[TensorMeta],
        attrs: Mapping[str, Any],
    ) -> Executable:
        language = dialect(with_tables=op.startswith("table_"), has_fast_float64=self._is_wide)
        plan = plan_call(op, inputs, outputs, attrs, language, self._cores)
        with delay_fork():
            launches = [_call_driver(self._bind, op, language, each) for each in plan.launches]

        def execute(allocate: Any, *buffers: Buffer) -> None:
            check_indices(op, inputs, attrs, lambda: self.download(buffers[1], inputs[1]))
            scratch = [allocate(size) for size in plan.scratch]
            for launch in launches:
                _call_driver(launch, [*buffers, *(each.buffer for each in scratch)])

        return execute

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
