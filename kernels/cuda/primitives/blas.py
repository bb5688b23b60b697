"""Matrix products as steps of a schedule. Operands go to cuBLAS as they lie, in their own dtype."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from placeops.kernels.common import Axis, broadcast_strides, ceil_div, coalesce
from placeops.registry import DTYPES, Array, DType, compute_dtype, is_complex, require

from ..generated import copy, primitive
from ..offsets import MAX_RANK, offset_calculator
from ..runtime import cublas
from ..schedule import VECTOR_BYTES, Buffer, Schedule, next_power_of_two
from ..sources import Source
from ..views import Strided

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
    """One call to cuBLAS, in its own column-major terms: c = alpha op(a) op(b) + beta c."""

    function: str
    operations: tuple[str, str]
    sizes: tuple[int, int, int]
    """m, n and k."""
    operands: tuple[Operand, ...]
    batch: tuple[int, ...]
    """The number of matrices, for a function that takes one."""
    workspace: Buffer
    factors: tuple[float, float]
    """alpha and beta."""
    is_tf32: bool
    """May it round float32 operands to the 11 bits of float16?"""
    waits: bool = False

    def bind(self, device: int) -> Callable[[Sequence[int], int], None]:
        idle = cublas.idle_handles[device]
        idle.append(cublas.take_handle(device))  # now, since a stream capture could not create one
        real = compute_dtype(self.operands[-1].dtype).char.lower()
        alpha, beta = (_scalar(each, real).ctypes.data for each in self.factors)
        precision = cublas.COMPUTE_64F if real == "d" else cublas.COMPUTE_32F
        precision = cublas.COMPUTE_32F_FAST_TF32 if self.is_tf32 else precision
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
                cublas.call(self.function, handle, *head, at_a, *a, at_b, *b, beta, at_c, *c, *tail)
            finally:
                idle.append(handle)

        return step


@functools.cache
def _scalar(value: float, dtype: str) -> Array:
    """Reads the same as a real and as a complex number, and is aligned as a cuDoubleComplex."""
    memory = np.zeros(2 * VECTOR_BYTES, np.uint8)
    scalar = memory[-memory.ctypes.data % VECTOR_BYTES :][:VECTOR_BYTES].view(dtype)
    scalar[0] = value
    return scalar


def product(
    schedule: Schedule,
    a: Strided,
    b: Strided,
    out: Strided,
    *,
    exponent: int = 0,
    accumulates: bool = False,
    conjugates: tuple[bool, bool] = (False, False),
    is_tf32: bool = False,
) -> None:
    """out = 2^exponent a @ b, plus out if it `accumulates`, for views with the same batch axes.

    Each matrix has its rows or its columns contiguous, and only the latter kind `conjugates`.
    If the batch axes do not merge into one, each matrix must be as aligned as k allows.
    """
    if not _is_row_major(out):
        a, b, out, conjugates = b.mT, a.mT, out.mT, conjugates[::-1]
    (m, n), k = out.shape[-2:], a.shape[-1]
    # cuBLAS sees each row-major matrix transposed, and (a b)ᵀ = bᵀ aᵀ.
    views, flags = (b, a, out), (*conjugates[::-1], False)
    operations = ["C" if c else "TN"[_is_row_major(x)] for x, c in zip(views, flags, strict=True)]
    leading = [x.strides[-2 if op == "N" else -1] for x, op in zip(views, operations, strict=True)]
    axes = coalesce(out.shape[:-2], *(x.strides[:-2] for x in views))
    count = math.prod(axis.size for axis in axes)
    require(
        max(m, n, k, count, *leading) <= _LARGEST_SIZE,
        f"cuBLAS takes sizes below 2**31, got {a.shape} by {b.shape}.",
    )
    starts = [(x.buffer, x.offset * x.dtype.itemsize) for x in views]
    layouts: list[tuple[int, ...]] = [(each,) for each in leading]
    if count == 1:
        function = "cublasGemmEx"
    elif len(axes) == 1:
        function = "cublasGemmStridedBatchedEx"
        layouts = list(zip(leading, axes[0].strides, strict=True))
    else:
        function, table = "cublasGemmBatchedEx", _pointer_table(schedule, views, axes, count)
        starts = [(table, 8 * count * i) for i in range(3)]
    operands = zip(views, starts, layouts, strict=True)
    # It holds the partial sums of a product that is split along k.
    room = next_power_of_two(64 * out.size * out.dtype.itemsize, *_WORKSPACE_BYTES)
    schedule.steps.append(
        Gemm(
            function,
            (operations[0], operations[1]),
            (n, m, k),
            tuple(Operand(buffer, x.dtype, at, layout) for x, (buffer, at), layout in operands),
            () if count == 1 else (count,),
            schedule.scratch(room + cublas.WORKSPACE_ALIGNMENT, "uint8", "workspace"),
            (2.0**exponent, float(accumulates)),
            is_tf32,
        )
    )


def _is_row_major(x: Strided) -> bool:
    return x.strides[-1] == 1 and x.strides[-2] >= x.shape[-1]


def is_matrix(x: Strided) -> bool:
    """Can `product` take it?"""
    return _is_row_major(x) or _is_row_major(x.mT)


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
    strides = (broadcast_strides(x.shape, out.shape)[:-2] for x in (a, b, out))
    axes = coalesce(out.shape[:-2], *strides)
    if op_a == "N" and axes[0].strides[1] == 0 and m * axes[0].size <= _LARGEST_SIZE:
        m *= axes.pop(0).size  # matrices that meet the same b are one taller matrix
    results, count, pitch = out, math.prod(axis.size for axis in axes), m * n
    if len(axes) > 1:
        # cuBLAS cannot see the addresses in a table, and takes all of them, those of the results
        # too, to be as aligned as k allows. k divides the size of a matrix of a or b, but results
        # may need gaps between them.
        unit = math.gcd(VECTOR_BYTES // a.dtype.itemsize, k)
        pitch = ceil_div(m * n, unit) * unit
        results = out if pitch == m * n else schedule.scratch(count * pitch, out.dtype)
        axes = [Axis(size, (*steps[:2], steps[2] // (m * n) * pitch)) for size, steps in axes]
        a, b = _aligned(schedule, a), _aligned(schedule, b)

    def matrices(operand: int, x: Buffer, op: str, rows: int, columns: int) -> Strided:
        shape = (*(axis.size for axis in reversed(axes)), rows, columns)
        batch = (axis.strides[operand] for axis in reversed(axes))
        return Strided(x, shape, (*batch, *((columns, 1) if op == "N" else (1, rows))))

    product(
        schedule,
        matrices(0, a, op_a, m, k),
        matrices(1, b, op_b, k, n),
        matrices(2, results, "N", m, n),
        conjugates=(op_a == "C" and is_complex(a.dtype), op_b == "C" and is_complex(a.dtype)),
    )
    if results is not out:
        copy(
            schedule, Strided(results, (count, m * n), (pitch, 1)), Strided.of(out, (count, m * n))
        )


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
    moved = schedule.scratch(x.size, x.dtype)
    schedule.copy(x, moved)
    return moved


def _pointer_table(
    schedule: Schedule, views: Sequence[Strided], axes: list[Axis], count: int
) -> Buffer:
    """Queues a launch that lists the address of each matrix, for one operand after another."""
    table, (a, b, c) = schedule.scratch(3 * count, "uint64", "pointers"), (x.buffer for x in views)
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
        first=[x.offset for x in views],
        operand_bytes=a.dtype.itemsize,
        result_bytes=c.dtype.itemsize,
        batch=offset_calculator(axes),
    )
    return table
