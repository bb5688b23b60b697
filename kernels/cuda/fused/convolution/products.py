"""A convolution and its filter's gradient as matrix products, one tile of the output at a time.

A pixel's patch is a row of one matrix for the whole tile, whatever its sample. That copies x once
for each tap. Where there are pixels enough, each row of the output is a product of its own, across
the samples. Neighbouring products then share lines of their patches, and x is copied only once for
each column of the filter.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from placeops.kernels.common import ceil_div
from placeops.opdefs.common.windows import Window
from placeops.registry import Shape, compute_dtype, require

from ...generated import copy, total
from ...primitives.blas import is_matrix, product
from ...schedule import TILE_BYTES, VECTOR_BYTES, Schedule
from ...sources import Source
from ...views import Strided, padded, scratch_rows, tile_shape, tiles
from ..epilogue import NO_EPILOGUE, Epilogue
from .problem import Problem

_THREADS = 256
_TILE_BYTES = TILE_BYTES * 2 // 5
"""In a gradient, the largest patches, products and sums may each come from another tile."""
_LEAST_PIXELS = 256
"""A product of a batch has at least so many, or it would leave the tensor cores idle."""
_SHARED_ROWS = 16
"""A tile that shares lines has at least half as many rows, if the output has."""


class Tile(NamedTuple):
    problem: Problem
    shares_lines: bool

    def by_products(self, images: Strided) -> Strided:
        """A view like out's as [groups, products of a group, samples, rows, columns, ...]."""
        rows, channels = images.shape[1], range(5, len(images.shape) + 1)
        apart = images.split(1, *((rows, 1) if self.shares_lines else (1, rows)))
        return apart.transpose(4, 1, 0, 2, 3, *channels)

    def in_place(self, images: Strided) -> Strided | None:
        """Such a view as [products, pixels, channels], if cuBLAS can take it as it lies."""
        view = self.by_products(images).merged(5, len(images.shape) + 1)
        view = view and view.merged(2, 5)
        view = view and view.merged(0, 2)
        return view if view and view.is_aligned and is_matrix(view) else None

    def patches(self, schedule: Schedule, role: str) -> Strided:
        """[products, pixels, terms]. Each line of terms is `padded` with zeros."""
        problem, x = self.problem, self.problem.x
        rows, columns = problem.rows, problem.columns
        groups, products, *pixel_axes = self.by_products(problem.out).shape[:5]
        if problem.taps == 1 and not problem.reads_padding:
            steps = (slice(-each.before, None, each.stride) for each in (rows, columns))
            read = x[slice(None), *steps][tuple(map(slice, problem.out.shape[:3]))]
            if problem.depth == _line(problem) and (matrices := self.in_place(read)):
                return matrices
        pixels, line, width = math.prod(pixel_axes), _line(problem), padded(1, x.dtype)
        lines = (products - 1) * rows.stride + rows.kernel
        if problem.channels_last:
            whole = scratch_rows(schedule, role, (groups, pixels, lines * line), x.dtype)
            sizes = {"pixels": pixels, "terms": line // width}
        else:
            whole = scratch_rows(schedule, role, (groups, lines * line, pixels), x.dtype).mT
            sizes = {"pixels": ceil_div(pixels, width), "terms": line}
        require(
            whole.buffer.size < 2**31,
            f"a patch must have fewer than 2**31 elements, got {rows.kernel * line * groups}.",
        )
        fields, vectors = problem.input_fields(), whole.buffer.size // width
        fields["rows"]["count"] = pixel_axes[1]
        schedule.launch(
            Source.of("fused/convolution/patches.cu", T=x.dtype),
            f"patches_channels_{'last' if problem.channels_last else 'first'}",
            ceil_div(vectors, _THREADS),
            _THREADS,
            x=x.buffer,
            patches=whole.buffer,
            vectors=vectors,
            pixel_count=pixels,
            lines=lines,
            **sizes,
            depth=problem.depth,
            has_whole_vectors=problem.depth % width == 0 and x.buffer.alignment >= VECTOR_BYTES,
            input=fields,
        )
        matrices = whole.cut(2, slice(rows.kernel * line))
        if self.shares_lines:
            return matrices.with_axes(0, 1, [products], [rows.stride * line * whole.strides[2]])
        return matrices


def _line(problem: Problem) -> int:
    """The terms that one row of the filter meets."""
    return padded(problem.columns.kernel * problem.depth, problem.x.dtype)


def _tiles(problem: Problem, sum_bytes: int = 0) -> Iterator[Tile]:
    """For a filter's gradient, `sum_bytes` is the size of the sums that each product writes."""
    shape, dtype = problem.out.shape[:3], problem.x.dtype
    of_line = problem.groups * _line(problem) * dtype.itemsize
    of_out = problem.groups * padded(problem.filters, dtype) * compute_dtype(dtype).itemsize
    # With the channels first, a pointwise product can read a large image where it lies.
    plane = math.prod(problem.x.shape[1:3])
    is_per_sample = (
        (problem.taps, problem.groups, problem.x.shape[1:3]) == (1, 1, shape[1:])
        and not problem.channels_last
        and plane == padded(plane, dtype) >= max(_LEAST_PIXELS, sum_bytes // of_out)
    )
    of_pixel = problem.rows.kernel * of_line + (1 + is_per_sample) * of_out
    shared = _shared_tile(problem, of_line, of_out, sum_bytes)
    for part in tiles(shape, shared or tile_shape(shape, _TILE_BYTES // of_pixel)):
        own = problem.tile(*part)
        if is_per_sample:  # each sample is then a group
            x, out = (y.transpose(3, 1, 2, 0, *range(4, len(y.shape))) for y in (own.x, own.out))
            own = own._replace(x=x, out=out)
        yield Tile(own, bool(shared))


def _shared_tile(problem: Problem, of_line: int, of_out: int, sum_bytes: int) -> Shape | None:
    """The tile for sharing lines, if that pays, given a pixel's bytes in a line and in out."""
    (samples, height, width), rows = problem.out.shape[:3], problem.rows
    saved, least = (rows.kernel - rows.stride) * of_line, min(height, _SHARED_ROWS)
    if saved <= 0 or problem.groups > 1 or rows.dilation > 1:
        return None
    of_pixel = rows.stride * of_line + ceil_div(2 * saved, least) + of_out
    # Each row has sums of its own, so a gradient takes samples before rows.
    if sum_bytes:
        (samples,) = tile_shape(
            (samples,), (_TILE_BYTES // least - sum_bytes) // (width * of_pixel)
        )
        (height,) = tile_shape((height,), _TILE_BYTES // (samples * width * of_pixel + sum_bytes))
        tile: Shape = samples, height, width
    else:
        tile = tile_shape((samples, height, width), _TILE_BYTES // of_pixel)
    pays = tile[0] * tile[2] >= max(_LEAST_PIXELS, sum_bytes // saved)
    return tile if pays and tile[1] > (least - 1) // 2 and width * of_pixel <= _TILE_BYTES else None


def _by_lines(problem: Problem, matrices: Strided) -> Strided:
    """[products, filters, terms] in the shape of the filter, without the lines' padding."""
    view = matrices.split(2, problem.rows.kernel, _line(problem))
    view = view.split(3, problem.columns.kernel, problem.depth)
    return view.split(1, *problem.filter.shape[1:-3])


def _weights(schedule: Schedule, problem: Problem) -> Strided:
    """The filter as [groups, filters, terms]."""
    filter, rank = problem.filter, len(problem.filter.shape)
    shape = problem.groups, problem.filters, problem.rows.kernel * _line(problem)
    view = filter.merged(rank - 3, rank)
    view = view and view.merged(1, rank - 3)
    if view and view.shape == shape and view.is_aligned and is_matrix(view):
        return view
    packed = scratch_rows(schedule, "weights", shape, filter.dtype)
    if packed.size > filter.size:
        schedule.zero(packed.buffer)
    copy(schedule, filter, _by_lines(problem, packed))
    return packed


def convolve(schedule: Schedule, problem: Problem, epilogue: Epilogue = NO_EPILOGUE) -> None:
    weights, is_plain = _weights(schedule, problem).mT, epilogue == NO_EPILOGUE
    dtype = problem.out.dtype if is_plain else compute_dtype(problem.out.dtype)
    for tile in _tiles(problem):
        patches, out = tile.patches(schedule, "patches"), tile.by_products(tile.problem.out)
        count, pixels, _ = patches.shape
        factors = (
            patches,
            weights.with_axes(0, 1, [count], [weights.strides[0] * (problem.groups > 1)]),
        )
        if is_plain and (results := tile.in_place(tile.problem.out)):
            product(schedule, *factors, results)
            continue
        if problem.channels_last:
            results = scratch_rows(schedule, "products", (count, pixels, problem.filters), dtype)
        else:
            results = scratch_rows(schedule, "products", (count, problem.filters, pixels), dtype).mT
        product(schedule, *factors, results)
        results = (
            results.split(2, *out.shape[5:]).split(1, *out.shape[2:5]).split(0, *out.shape[:2])
        )
        if is_plain:
            copy(schedule, results, out)
        else:
            of_group = problem.filters * (problem.groups > 1)
            epilogue.apply(schedule, results, out, (of_group, 0, 0, 0, 0, 1))


def filter_gradient(schedule: Schedule, problem: Problem) -> None:
    """Writes `filter`, from x and the gradient in `out`. Each product has sums of its own."""
    wide, sums = compute_dtype(problem.x.dtype), None
    shape = problem.filters, problem.rows.kernel * _line(problem)
    for tile in _tiles(problem, math.prod(shape) * wide.itemsize):
        own = tile.problem
        rows, columns = (Window(size, 1, 1, 1, 0, 0) for size in own.out.shape[1:3])
        pointwise = tile._replace(problem=own._replace(x=own.out, rows=rows, columns=columns))
        grads = pointwise.patches(schedule, "products").cut(2, slice(problem.filters))
        patches, is_later = tile.patches(schedule, "patches"), sums is not None
        sums = sums or scratch_rows(schedule, "sums", (patches.shape[0], *shape), wide)
        product(
            schedule, grads.mT, patches, sums.cut(0, slice(patches.shape[0])), accumulates=is_later
        )
    assert sums is not None
    total(schedule, _by_lines(problem, sums), problem.filter)
