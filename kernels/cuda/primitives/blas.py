"""Matrix products as steps of a schedule. Operands go to cuBLAS as they lie, in their own dtype."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from placeops.kernels.common import Axis, broadcast_strides, ceil_div, coalesce
from placeops.registry import DTYPES, DType, compute_dtype, is_complex, require

from ..generated import primitive, strided_copy
from ..offsets import MAX_RANK, offset_calculator
from ..runtime import cublas
from ..schedule import VECTOR_BYTES, Buffer, Schedule, next_power_of_two
from ..sources import Source

_LARGEST_SIZE = 2**31 - 1
_WORKSPACE_BYTES = 4 << 20, 32 << 20
"""NVIDIA recommends the first size before Hopper, and the second from Hopper on."""
_THREADS = 128


class Operand(NamedTuple):
    buffer: Buffer
    """The matrices, or for cublasGemmBatchedEx the pointers to them."""
    dtype: DType
    """That of the matrices. 16-bit operands may have a float32 result."""
    offset: int
    """The operand starts this many bytes into the buffer."""
    layout: tuple[int, ...]
    """The leading dimension and, for cublasGemmStridedBatchedEx, the stride between matrices."""


@dataclass
class Gemm:
    """One call to cuBLAS, in its own column-major terms: c = op(a) op(b)."""

    function: str
    operations: tuple[str, str]
    sizes: tuple[int, int, int]
    """m, n and k."""
    operands: tuple[Operand, ...]
    batch: tuple[int, ...]
    """The number of matrices, for a function that takes one."""
    workspace: Buffer
    waits: bool = False

    def bind(self, device: int) -> Callable[[Sequence[int], int], None]:
        idle = cublas.idle_handles[device]
        idle.append(cublas.take_handle(device))  # now, since a stream capture could not create one
        wide = compute_dtype(self.operands[-1].dtype)
        alpha = _ONES[wide.char.lower()]
        precision = cublas.COMPUTE_64F if wide.char in "dD" else cublas.COMPUTE_32F
        head = (*(cublas.OPERATIONS[each] for each in self.operations), *self.sizes, alpha)
        tail = (*self.batch, precision, cublas.GEMM_DEFAULT)
        a, b, c = ((DTYPES[x.dtype.name].cuda, *x.layout) for x in self.operands)
        starts = [(each.buffer.slot, each.offset) for each in self.operands]
        room = self.workspace.nbytes - cublas.WORKSPACE_ALIGNMENT

        def step(addresses: Sequence[int], stream: int) -> None:
            at_a, at_b, at_c = [addresses[slot] + offset for slot, offset in starts]
            workspace = addresses[self.workspace.slot]
            workspace += -workspace % cublas.WORKSPACE_ALIGNMENT
            handle = cublas.take_handle(device)
            try:
                cublas.call("cublasSetStream_v2", handle, stream)  # this resets the workspace
                cublas.call("cublasSetWorkspace_v2", handle, workspace, room)
                cublas.call(
                    self.function, handle, *head, at_a, *a, at_b, *b, _ZERO, at_c, *c, *tail
                )
            finally:
                idle.append(handle)

        return step


# alpha and beta. Each reads the same as a real and as a complex number, and is on the 16-byte
# boundary that a cuDoubleComplex needs.
_bytes = np.zeros(4 * VECTOR_BYTES, np.uint8)
_scalars = _bytes[-_bytes.ctypes.data % VECTOR_BYTES :][: 3 * VECTOR_BYTES].reshape(3, -1)
_scalars[1].view(np.float32)[0] = _scalars[2].view(np.float64)[0] = 1
_ZERO, _ONES = _scalars.ctypes.data, {"f": _scalars[1].ctypes.data, "d": _scalars[2].ctypes.data}


def gemm(
    schedule: Schedule, a: Buffer, b: Buffer, out: Buffer, *, op_a: str = "N", op_b: str = "N"
) -> None:
    """out = op_a(a) @ op_b(b), for shapes [..., rows, columns] whose batch axes broadcast.

    An op is "N" for none, "T" for the transpose, or "C" for the conjugate transpose.
    """
    if a.size == 0 or b.size == 0:
        schedule.zero(out)
        return
    (m, n), k = out.shape[-2:], a.shape[-1 if op_a == "N" else -2]
    if not is_complex(out.dtype):
        op_a, op_b = op_a.replace("C", "T"), op_b.replace("C", "T")
    # cuBLAS sees each row-major matrix transposed, and (a b)ᵀ = bᵀ aᵀ.
    buffers = b, a, out
    axes = coalesce(out.shape[:-2], *(broadcast_strides(x.shape, out.shape)[:-2] for x in buffers))
    if op_a == "N" and axes[0].strides[0] == 0 and m * axes[0].size <= _LARGEST_SIZE:
        m *= axes.pop(0).size  # matrices that meet the same b are one taller matrix
    count = math.prod(axis.size for axis in axes)
    require(
        max(m, n, k, count) <= _LARGEST_SIZE,
        f"cuBLAS takes sizes below 2**31, got {a.shape} by {b.shape}.",
    )
    # It holds the partial sums of a product that is split along k.
    room = next_power_of_two(64 * out.nbytes, *_WORKSPACE_BYTES)
    workspace = schedule.scratch(room + cublas.WORKSPACE_ALIGNMENT, "uint8")

    def queue(function: str, operands: list[Operand], *batch: int) -> None:
        schedule.steps.append(
            Gemm(function, (op_b, op_a), (n, m, k), (*operands,), batch, workspace)
        )

    if count == 1:
        queue("cublasGemmEx", [Operand(x, x.dtype, 0, (x.shape[-1],)) for x in buffers])
    elif len(axes) == 1:
        strides = zip(buffers, axes[0].strides, strict=True)
        operands = [Operand(x, x.dtype, 0, (x.shape[-1], stride)) for x, stride in strides]
        queue("cublasGemmStridedBatchedEx", operands, count)
    else:
        # cuBLAS cannot see the addresses in a table, and takes all of them, those of the results
        # too, to be as aligned as k allows. k divides the size of a matrix of a or b, but results
        # may need gaps between them.
        unit = math.gcd(VECTOR_BYTES // a.dtype.itemsize, k)
        pitch = ceil_div(m * n, unit) * unit
        padded = out if pitch == m * n else schedule.scratch(count * pitch, out.dtype)
        axes = [Axis(size, (*steps[:2], steps[2] // (m * n) * pitch)) for size, steps in axes]
        aligned = _aligned(schedule, b), _aligned(schedule, a), padded
        table = _pointer_table(schedule, aligned, axes, count)
        operands = [
            Operand(table, x.dtype, 8 * count * i, (x.shape[-1],)) for i, x in enumerate(buffers)
        ]
        queue("cublasGemmBatchedEx", operands, count)
        if padded is not out:
            strided_copy(schedule, padded, replace(out, shape=(count, m * n)), (pitch, 1))


def integer_gemm(
    schedule: Schedule, a: Buffer, b: Buffer, out: Buffer, *, op_a: str = "N", op_b: str = "N"
) -> None:
    """`gemm` of int8 into int32, through float64, where every sum is exact.

    cuBLAS's own integer product takes only some sizes and layouts.
    """
    wide_a, wide_b, sums = (
        replace(schedule.scratch(x.size, "float64"), shape=x.shape) for x in (a, b, out)
    )
    primitive(schedule, "cast", [a], wide_a)
    primitive(schedule, "cast", [b], wide_b)
    gemm(schedule, wide_a, wide_b, sums, op_a=op_a, op_b=op_b)
    whole = replace(schedule.scratch(out.size, "int64"), shape=out.shape)
    primitive(schedule, "cast", [sums], whole)
    primitive(schedule, "cast", [whole], out)  # it wraps around, as an int32 sum would


def _aligned(schedule: Schedule, x: Buffer) -> Buffer:
    """Returns x, or a copy of it if it is a view that starts off a 16-byte boundary."""
    if x.alignment >= VECTOR_BYTES:
        return x
    copy = schedule.scratch(x.size, x.dtype)
    schedule.copy(x, copy)
    return copy


def _pointer_table(
    schedule: Schedule, buffers: Sequence[Buffer], axes: list[Axis], count: int
) -> Buffer:
    """Queues a launch that lists the address of each matrix, for one operand after another."""
    table, (a, b, c) = schedule.scratch(3 * count, "uint64"), buffers
    schedule.launch(
        Source.of("primitives/gemm_pointers.cu", OPERANDS=3, MAX_RANK=MAX_RANK),
        "gemm_pointers",
        ceil_div(count, _THREADS),
        _THREADS,
        a=a,
        b=b,
        c=c,
        table=table,
        count=count,
        operand_bytes=a.dtype.itemsize,
        result_bytes=c.dtype.itemsize,
        batch=offset_calculator(axes),
    )
    return table
