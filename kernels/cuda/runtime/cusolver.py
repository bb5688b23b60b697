"""cuSOLVER's batched Hermitian eigensolver as a step of a schedule. CuPy has no binding for it."""

import contextlib
import ctypes
import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

from cupy.cuda import runtime

from placeops.registry import DTYPES, BackendUnavailableError, as_dtype, reason_of, require

from ..schedule import Buffer
from .cublas import error_for
from .memory import allocator_for
from .stream_capture import capture_on

# handle, params, jobz, uplo, n; A's type, A, lda; W's type, W; the type of the arithmetic
_PROBLEM = [c_void_p, c_void_p, c_int, c_int, c_int64, c_int, c_void_p, c_int64]
_PROBLEM += [c_int, c_void_p, c_int]
_WORKSPACE = [c_void_p, c_size_t]
PROTOTYPES: dict[str, list[Any]] = {
    "cusolverDnCreate": [c_void_p],
    "cusolverDnCreateParams": [c_void_p],
    "cusolverDnSetStream": [c_void_p, c_void_p],
    "cusolverDnXsyevBatched_bufferSize": [*_PROBLEM, c_void_p, c_void_p, c_int64],
    "cusolverDnXsyevBatched": [*_PROBLEM, *_WORKSPACE, *_WORKSPACE, c_void_p, c_int64],
}
_ALLOC_FAILED = 2
_FILL_MODE_UPPER = 1
"""CUDA.jl's tests found the lower triangle to fail at random in complex64."""

# cuSOLVER indexes a batch with 32 bits, and its workspace grows with the batch.
_MAX_BATCH_BYTES, _MAX_BATCH, _MAX_WORKSPACE_BYTES = 2**31 - 1, 2**14, 2**30

_idle_handles: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)


def load_library() -> Any:
    try:
        found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cusolver")
        loaded = ctypes.CDLL(found.abs_path)
        for name, prototype in PROTOTYPES.items():
            getattr(loaded, name).argtypes = prototype
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise BackendUnavailableError(
            "eigvalsh above n = 64 needs the cuSOLVER of CUDA 12.6.2 or later. In a clone of "
            "placeops, run `pip install '.[cuda13]'`, or '.[cuda12]' with a driver older than 580. "
            f'Or pass variant="reference", which works with any cuSOLVER. ({reason_of(error)})'
        ) from error
    return loaded


library = functools.cache(load_library)


def _call(name: str, *arguments: int) -> None:
    if status := getattr(library(), name)(*arguments):
        raise error_for("cuSOLVER", f"{name} failed with status {status}.", status, _ALLOC_FAILED)


def _create(name: str) -> int:
    created = c_void_p()
    _call(name, ctypes.addressof(created))
    return created.value or 0


@contextlib.contextmanager
def _handle(device: int) -> Iterator[tuple[int, int]]:
    """Yields a handle and its parameters on the current device, for this thread's sole use."""
    try:
        taken = _idle_handles[device].pop()
    except IndexError:
        taken = _create("cusolverDnCreate"), _create("cusolverDnCreateParams")
    try:
        yield taken
    finally:
        _idle_handles[device].append(taken)


@dataclass
class SyevBatched:
    """Overwrites column-major matrices with their eigenvectors. `info` is 0 where they converged.

    It is one call, unless the batch is beyond cuSOLVER's limits.
    """

    matrices: Buffer
    values: Buffer
    info: Buffer
    n: int
    with_vectors: bool
    waits: bool = True

    def _problem(self, matrices: int, values: int) -> tuple[int, ...]:
        element, real = (DTYPES[each.dtype.name].cuda for each in (self.matrices, self.values))
        mode = int(self.with_vectors), _FILL_MODE_UPPER
        return *mode, self.n, element, matrices, self.n, real, values, element

    def bind(self, device: int) -> Callable[[Sequence[int], int], None]:
        batch, buffers = self.info.size, (self.matrices, self.values, self.info)

        def workspace_bytes(count: int) -> tuple[int, int]:
            """Returns the workspace that `count` matrices need, on the device and on the host."""
            sizes = c_size_t(), c_size_t()
            with _handle(device) as handle:
                arguments = *handle, *self._problem(0, 0), *map(ctypes.addressof, sizes), count
                _call("cusolverDnXsyevBatched_bufferSize", *arguments)
            return sizes[0].value, sizes[1].value

        chunk = max(1, min(batch, _MAX_BATCH, _MAX_BATCH_BYTES * batch // self.matrices.nbytes))
        while chunk > 1 and workspace_bytes(chunk)[0] > _MAX_WORKSPACE_BYTES:
            chunk //= 2
        both = workspace_bytes(chunk), workspace_bytes(batch % chunk or chunk)
        device_bytes, host_bytes = map(max, *both)

        def step(addresses: Sequence[int], stream: int) -> None:
            require(
                not capture_on(stream),
                f"cuSOLVER waits for the GPU, so a CUDA graph cannot capture n = {self.n}.\n"
                "Call it outside the capture, or keep n at most 64.",
            )
            on_device = allocator_for(stream)((device_bytes,), as_dtype("uint8"))
            on_host = ctypes.create_string_buffer(host_bytes)
            workspaces = on_device.data.ptr, device_bytes, ctypes.addressof(on_host), host_bytes
            with _handle(device) as handle:
                _call("cusolverDnSetStream", handle[0], stream)
                for first in range(0, batch, chunk):
                    a, w, info = (addresses[x.slot] + x.nbytes // batch * first for x in buffers)
                    arguments = *handle, *self._problem(a, w), *workspaces, info
                    _call("cusolverDnXsyevBatched", *arguments, min(chunk, batch - first))
                    # Queued work may still use the handle and the host's workspace.
                    runtime.streamSynchronize(stream)

        return step
