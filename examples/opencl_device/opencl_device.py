"""A whole placeops back end on any OpenCL device, such as an AMD or Intel GPU. Its place is "cl".

placeops writes the kernels and fuses them. This file only holds memory, compiles and launches.
PYOPENCL_CTX chooses among several devices.
"""

import functools
import os
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from placeops.loops import OPENCL, CompilerBackend
from placeops.registry import DTYPES, BackendUnavailableError

launching = threading.Lock()
"""A kernel object holds its arguments, so it serves one launch at a time."""


@functools.cache
def connect() -> tuple[Any, Any, int]:
    """Neither pyopencl nor a driver is loaded until the place is used."""
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # or PoCL compiles twice
    import pyopencl as cl

    return cl, cl.CommandQueue(cl.create_some_context(interactive=False)), os.getpid()


def opened() -> tuple[Any, Any]:
    """pyopencl and the queue."""
    cl, queue, process = connect()
    if process != os.getpid():
        raise BackendUnavailableError("OpenCL hangs in a forked child; start it with 'spawn'.")
    return cl, queue


@functools.cache
def load(binary: bytes) -> Any:
    cl, queue = opened()
    return cl.Kernel(cl.Program(queue.context, [queue.device], [binary]).build(), "run")


class OpenClBackend(CompilerBackend):
    name = "cl"
    dialect = OPENCL
    allows_threads = True
    options: Sequence[str] = ("-w",)

    @property
    def dtypes(self) -> set[str]:
        return set(DTYPES) - (
            set() if opened()[1].device.double_fp_config else {"float64", "complex128"}
        )

    def probe(self) -> str:
        """The cache goes by this, so it has all that changes a binary."""
        device, flags = opened()[1].device, [*self.options, os.getenv("POCL_EXTRA_BUILD_FLAGS", "")]
        return " ".join([f"{device.name}, {device.platform.name}", device.driver_version, *flags])

    def cores(self) -> int:
        return opened()[1].device.max_compute_units

    def allocate(self, size: int) -> Any:
        cl, queue = opened()
        try:
            return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size)
        except cl.Error as error:
            raise MemoryError(error) from error

    def copy_in(self, buffer: Any, data: Any) -> None:
        cl, queue = opened()
        cl.enqueue_copy(queue, buffer, data)

    def copy_out(self, buffer: Any, data: Any) -> None:
        cl, queue = opened()
        cl.enqueue_copy(queue, data, buffer)

    def compile(self, source: str) -> bytes:
        cl, queue = opened()
        exact = queue.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = [*self.options, *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program = cl.Program(queue.context, source).build(options, [queue.device])
        return bytes(program.binaries[0])

    def launch(self, binary: bytes, buffers: Sequence[Any], groups: int) -> None:
        threads = self.dialect.threads
        with launching:
            load(binary)(opened()[1], (groups * threads,), (threads,), *buffers)
