"""Strided views of a schedule's buffers, and the tiles that bound a call's scratch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from placeops.kernels.common import ceil_div, coalesce
from placeops.registry import DType, Shape

from .schedule import VECTOR_BYTES, Buffer, Schedule


@dataclass(frozen=True)
class Strided:
    """A view, as in NumPy. Its strides and offset count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, buffer: Buffer, shape: Shape | None = None) -> "Strided":
        """A row-major view of a buffer's first elements."""
        shape = buffer.shape if shape is None else shape
        return cls(buffer, shape, tuple(math.prod(shape[k + 1 :]) for k in range(len(shape))))

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_aligned(self) -> bool:
        """Does each run of neighbouring elements start on a 16-byte boundary?"""
        along = max((k for k, step in enumerate(self.strides) if step == 1), default=None)
        steps = (step for k, step in enumerate(self.strides) if self.shape[k] > 1 and k != along)
        step_bytes = math.gcd(self.offset, *steps) * self.dtype.itemsize
        return math.gcd(step_bytes, self.buffer.alignment) == VECTOR_BYTES

    @property
    def mT(self) -> "Strided":  # noqa: N802 - NumPy's name
        rank = len(self.shape)
        return self.transpose(*range(rank - 2), rank - 1, rank - 2)

    def __getitem__(self, index: tuple[slice, ...]) -> "Strided":
        shape, strides, offset = list(self.shape), list(self.strides), self.offset
        for axis, part in enumerate(index):
            taken = range(shape[axis])[part]
            offset += taken.start * strides[axis]
            shape[axis], strides[axis] = len(taken), taken.step * strides[axis]
        return Strided(self.buffer, tuple(shape), tuple(strides), offset)

    def cut(self, axis: int, part: slice) -> "Strided":
        return self[(slice(None),) * (axis % len(self.shape)) + (part,)]

    def transpose(self, *axes: int) -> "Strided":
        shape, strides = (tuple(each[k] for k in axes) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast_to(self, shape: Shape) -> "Strided":
        own = (x * (size > 1) for x, size in zip(self.strides, self.shape, strict=True))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *own))

    def split(self, axis: int, *sizes: int) -> "Strided":
        """Makes several axes of one. If they have fewer elements, its last ones are dropped."""
        steps = [self.strides[axis] * math.prod(sizes[k + 1 :]) for k in range(len(sizes))]
        return self.with_axes(axis, axis + 1, sizes, steps)

    def merged(self, start: int, stop: int) -> "Strided | None":
        """Makes one axis of several, if that takes no copy."""
        inner, *others = coalesce(self.shape[start:stop], self.strides[start:stop])
        step = inner.strides[0] if inner.size > 1 else self.strides[stop - 1]
        return None if others else self.with_axes(start, stop, [inner.size], [step])

    def with_axes(
        self, start: int, stop: int, sizes: Sequence[int], steps: Sequence[int]
    ) -> "Strided":
        """Puts other axes in the place of some."""
        shape = (*self.shape[:start], *sizes, *self.shape[stop:])
        return replace(
            self, shape=shape, strides=(*self.strides[:start], *steps, *self.strides[stop:])
        )


def padded(size: int, dtype: DType) -> int:
    """Rounds a size up to a multiple of 16 bytes, as tensor cores need of a leading dimension."""
    unit = VECTOR_BYTES // dtype.itemsize
    return ceil_div(size, unit) * unit


def scratch_rows(schedule: Schedule, role: str, shape: Shape, dtype: DType) -> Strided:
    """Scratch of a shape, whose rows are `padded`."""
    whole = (*shape[:-1], padded(shape[-1], dtype))
    buffer = schedule.scratch(math.prod(whole), dtype, role)
    return Strided.of(buffer, whole).cut(-1, slice(shape[-1]))


def tile_shape(shape: Shape, points: int) -> Shape:
    """A tile of at most so many points, or of one. It keeps the last axes whole while they fit."""
    sizes: list[int] = []
    for size in reversed(shape):
        most = max(points // math.prod(sizes), 1)
        sizes.insert(0, ceil_div(size, ceil_div(size, most)))  # which evens out the last tile
        points = points if most >= size else 1
    return tuple(sizes)


def tiles(shape: Shape, tile: Shape) -> Iterator[tuple[slice, ...]]:
    """Cuts a grid into tiles. The first is the largest."""
    pairs = zip(shape, tile, strict=True)
    return itertools.product(
        *([slice(at, min(at + step, size)) for at in range(0, size, step)] for size, step in pairs)
    )
