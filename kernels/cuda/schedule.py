"""What a call will do on the GPU, worked out from its signature alone. Needs no CuPy.

A kernel is a function that fills in a `Schedule`. All checks happen here, once; `launch.py` then
runs the result for each call, on bare addresses.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from placeops.registry import DType, KernelError, Shape, TensorMeta, as_dtype

from .sources import Source

WARP = 32
VECTOR_BYTES = 16
MAX_BLOCKS = 2**31 - 1
TILE_BYTES = 400 << 20
"""Attention and convolution go through their work in tiles whose scratch is about this size."""
OPS_THAT_WAIT = frozenset({"eigvalsh", "gather", "scatter_add"})
"""The ops whose kernel may wait for the device."""


@dataclass(frozen=True)
class Buffer:
    """An input, output or scratch array. A call has its address at `slot` in a list."""

    slot: int
    shape: Shape
    dtype: DType
    alignment: int = VECTOR_BYTES
    """A power of two that divides the address. A view can start anywhere."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Launch(NamedTuple):
    source: Source
    kernel: str
    blocks: int
    threads: int
    buffers: tuple[Buffer | None, ...]
    """There is a buffer, or None, for each pointer in the kernel's arguments."""
    scalars: bytes


class Memset(NamedTuple):
    """Sets every byte to zero."""

    target: Buffer


class Memcpy(NamedTuple):
    source: Buffer
    target: Buffer


class LibraryCall(Protocol):
    """A step that brings its own code, such as a matrix product by cuBLAS."""

    waits: bool
    """Does the host wait for the device? Then no CUDA graph can hold it."""

    def bind(self, device: int) -> Callable[[Sequence[int], int], None]:
        """Returns `step(addresses, stream)`. The device is current here and when that runs."""


class Schedule:
    """The arrays that a call allocates, and the steps that it queues, in order."""

    def __init__(
        self,
        inputs: Sequence[TensorMeta | None],
        outputs: Sequence[TensorMeta | None],
        multiprocessors: int,
        alignments: Sequence[int] = (),
        has_fast_float64: bool = False,
    ) -> None:
        self.multiprocessors, self.has_fast_float64 = multiprocessors, has_fast_float64
        self.buffers: list[Buffer | None] = []
        self.steps: list[Launch | Memset | Memcpy | LibraryCall] = []
        self._roles: dict[tuple[str, DType], Buffer] = {}
        alignments = alignments or [VECTOR_BYTES] * len(inputs)
        self.inputs = tuple(map(self._add, inputs, alignments))
        self.outputs = tuple(map(self._add, outputs))
        """An output that is not wanted is None."""

    @property
    def waits(self) -> bool:
        """Does the host wait for the device in one of the steps?"""
        return any(not isinstance(x, Launch | Memset | Memcpy) and x.waits for x in self.steps)

    def _add(self, meta: TensorMeta | None, alignment: int = VECTOR_BYTES) -> Any:
        buffer = Buffer(len(self.buffers), meta.shape, meta.dtype, alignment) if meta else None
        self.buffers.append(buffer)
        return buffer

    def ignore(self, x: Buffer) -> None:
        """For an input of which the op reads only the shape. A call has no array for it."""
        self.buffers[x.slot] = None
        self.inputs = tuple(self.buffers[: len(self.inputs)])

    def scratch(self, size: int, dtype: DType | str, role: str = "") -> Buffer:
        """Adds a buffer of uninitialized memory that lasts for the call.

        Buffers of one `role` and dtype share their memory, so each lasts only until the next.
        """
        dtype = as_dtype(dtype)
        if not (largest := self._roles.get((role, dtype))):
            largest = self._add(TensorMeta((size,), dtype))
        buffer = replace(largest, shape=(size,))
        if role and size >= largest.size:
            self._roles[role, dtype] = self.buffers[buffer.slot] = buffer
        return buffer

    def zero(self, *buffers: Buffer | None) -> None:
        self.steps += [Memset(each) for each in buffers if each and each.size]

    def copy(self, source: Buffer, target: Buffer | None) -> None:
        if target and target.size:
            self.steps.append(Memcpy(source, target))

    def launch(
        self, source: Source, kernel: str, blocks: int, threads: int, /, **fields: Any
    ) -> None:
        """Queue a kernel, with every field of its arguments by name. None is a null pointer."""
        name = f"{source.file}: {kernel}"
        arguments, max_threads = source.kernels()[kernel]
        if blocks > MAX_BLOCKS:  # which takes arrays that no GPU has room for
            raise MemoryError(f"{kernel} would need {blocks} blocks; the most is {MAX_BLOCKS}.")
        if blocks <= 0 or threads % WARP or not 0 < threads <= max_threads:
            raise KernelError(f"{name} cannot run {blocks} blocks of {threads} threads.")
        buffers = []
        for field, dtype, is_written in arguments.pointers:
            buffer = fields.pop(field, "nothing")
            if buffer is not None:
                if not isinstance(buffer, Buffer) or (dtype is not None and dtype != buffer.dtype):
                    raise KernelError(f"{name} takes {field} as a buffer of {dtype}, got {buffer}.")
                if is_written and buffer.slot < len(self.inputs):
                    raise KernelError(f"{name} would write to an input, as {field}.")
            buffers.append(buffer)
        try:
            scalars = arguments.packed(fields)
        except TypeError as error:
            raise KernelError(f"{name}: {error}.") from error
        self.steps.append(Launch(source, kernel, blocks, threads, tuple(buffers), scalars))


def as_bits(buffer: Buffer) -> Buffer:
    """Views a buffer as raw bits, so that a kernel that only moves them compiles once per size."""
    size = buffer.dtype.itemsize
    return replace(buffer, dtype=as_dtype(f"uint{8 * size}" if size < 16 else "complex128"))


def vector_width(dtype: DType, length: int, *buffers: Buffer | None) -> int:
    """Returns the most elements per load that divide `length` and suit the buffers' addresses.

    Beside 16 bytes and one element there are four 16-bit elements, which fit a 14x14 image.
    """
    for width in (VECTOR_BYTES // dtype.itemsize, 4):
        fits = width * dtype.itemsize <= VECTOR_BYTES and length % width == 0
        if fits and all(
            each.alignment >= min(width * each.dtype.itemsize, VECTOR_BYTES)
            for each in buffers
            if each
        ):
            return width
    return 1


def next_power_of_two(at_least: int, low: int, high: int) -> int:
    """Rounds `at_least` up to a power of two, and clamps that between `low` and `high`."""
    return max(low, min(high, 1 << max(at_least - 1, 0).bit_length()))
