"""Launches scatter_add.cu, on sorted indices unless they are few."""

from placeops.kernels.common import ceil_div, outer_axis_inner
from placeops.registry import compute_dtype

from ..schedule import VECTOR_BYTES, Buffer, Schedule
from ..sources import Source
from .sort_indices import sort_indices

_THREADS, _CHUNK = 256, 256
_MOST_UNSORTED = 32
"""More indices than this are sorted. It must be below `_CHUNK`, as only sorted ones have chunks."""


def scatter_add(
    schedule: Schedule,
    x: Buffer,
    indices: Buffer,
    updates: Buffer,
    out: Buffer,
    extremes: Buffer | None,
    axis: int,
) -> None:
    if indices.size == 0:
        schedule.copy(x, out)
        return
    _, axis_size, slice_size = outer_axis_inner(x.shape, axis)
    width = VECTOR_BYTES // x.dtype.itemsize
    if slice_size % width or min(x.alignment, updates.alignment) < VECTOR_BYTES:
        width = 1
    source = Source.of("primitives/scatter_add.cu", T=x.dtype, CHUNK=_CHUNK)
    is_sorted = out.size > 0 and indices.size > _MOST_UNSORTED
    order, starts = sort_indices(schedule, indices, axis_size) if is_sorted else (None, None)
    chunks, chunk_sums = indices.size // _CHUNK, None

    def launch(kernel: str, vectors: int, slices: int, threads: int) -> None:
        schedule.launch(
            source,
            kernel + ("_scalar" if width == 1 else ""),
            ceil_div(threads, _THREADS),
            _THREADS,
            x=x,
            indices=indices,
            updates=updates,
            order=order,
            starts=starts,
            chunk_sums=chunk_sums,
            out=out,
            extremes=extremes,
            vectors=vectors,
            count=indices.size,
            axis_size=axis_size,
            chunks=chunks,
            slice_vectors=max(slice_size // width, 1),
            slices=max(slices, 1),
            is_int64=indices.dtype == "int64",
        )

    if is_sorted and chunks:
        chunk_sums = schedule.scratch(out.size // axis_size * chunks, compute_dtype(x.dtype))
        vectors = chunk_sums.size // width
        launch("scatter_add_chunks", vectors, chunks, vectors)
    vectors = out.size // width
    launch("scatter_add_rows", vectors, axis_size, max(vectors, indices.size))
