"""Finds the integer inputs that index an axis, such as ids and labels, and keeps them valid."""

import contextlib
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from placeops.registry import Array, Shape

from ..samples import widen
from .example import CallError, Example


@dataclass(frozen=True)
class Indices:
    example: Array
    size: int
    """The example's size of the axis that they index."""

    def _top(self, size: int) -> int:
        """The largest valid value for an axis of this size. Lengths and offsets may equal it."""
        return min(size - int(self.example.max() < self.size), np.iinfo(self.example.dtype).max)

    @property
    def _is_offsets(self) -> bool:
        values = self.example.ravel()
        return bool(values.max() == self.size and values[0] == 0 and (np.diff(values) >= 0).all())

    @property
    def _is_unique(self) -> bool:
        return bool(np.unique(self.example).size == self.example.size)

    def drawn(self, shape: Shape, size: int, rng: np.random.Generator) -> Array:
        """New indices that reach both ends of their range, ordered or unique as the example is."""
        count, top, given = math.prod(shape), self._top(size), self.example.ravel()
        low = int(given.max() == self.size and given.min() > 0)  # no length is 0
        if self._is_unique and 2 <= count <= top + 1 - low:
            values = low + 1 + rng.permutation(top - low - 1)[: count - 2]
        else:
            values = rng.integers(low, top + 1, max(count - 2, 0))
            if given.min() < 0:  # such as the label -100, which is ignored
                values[rng.random(values.size) < np.mean(given < 0)] = given.min()
        values = rng.permutation(np.r_[top, low, values][:count])
        is_sorted = self._is_offsets or (given.size > 5 and (given[1:] >= given[:-1]).all())
        return (np.sort(values) if is_sorted else values).astype(given.dtype).reshape(shape)

    def fitted(self, values: Array, size: int, rng: np.random.Generator) -> Array:
        """The values, changed as little as keeps them valid for a shrunk axis."""
        is_permutation = self._is_unique and self.example.size == self.size
        if self._is_offsets or is_permutation:
            return self.drawn(values.shape, size, rng)
        return np.asarray(np.minimum(values, self._top(size)))


def find_indices(
    example: Example, reference: Callable[..., Any], name: str, sizes: Collection[int]
) -> Indices | None:
    """An input indexes a size if the reference takes size - 1, and fails, clamps or wraps beyond.

    This runs on the host, since an index out of range would end a CUDA context. It raises CallError
    if the reference cannot run there.
    """
    given, wide = example.arrays[name], {key: widen(x) for key, x in example.arrays.items()}
    if not given.size or given.max() < 0 or np.unique(given[given < 0]).size > 1:
        return None

    def results(values: Array) -> list[bytes]:
        outcome = example.run(reference, wide | {name: values}, backward=False, on_host=True)
        return [x.tobytes() for x in outcome.results.values()]

    def with_largest(value: int) -> list[bytes] | None:
        with contextlib.suppress(CallError, OverflowError):
            return results(np.where(given == given.max(), given.dtype.type(value), given))
        return None

    results(given)
    for size in sorted(size for size in sizes if given.max() <= size <= np.iinfo(given.dtype).max):
        if with_largest(max(size - 1, given.max())) is not None:
            beyond = with_largest(size + 1)
            if beyond in (None, with_largest(size + 2), with_largest(1)):
                return Indices(given, size)
    return None
