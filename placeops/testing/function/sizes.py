"""Which of an example's sizes may change together, and its arrays at other sizes.

An op's sizes are told apart by InferShape, at no cost (`cases/resize.py`). A function has none, and
each guess would run its reference, so here a size is known by its value: equal ones stay equal.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from placeops.libraries import Named
from placeops.registry import Array, Shape, listed

from ..cases.bisection import cropped
from ..cases.lengths import TILE, resampled
from .example import CallError, Example
from .indices import Indices, find_indices

Sizes: TypeAlias = Mapping[int, int]
"""The new size for each of the example's that changes. So equal sizes stay equal."""

_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128)
_POOL = 4096
_COSTLY = 2**17
"""Above this many elements, an example's sizes are tried at short lengths first."""


@dataclass(frozen=True)
class Inputs:
    """One case's inputs, on the host."""

    arrays: Named
    sizes: Sizes = field(default_factory=dict)
    layouts: Mapping[str, str] = field(default_factory=dict)
    has_ties: bool = False
    """Values tie or lie on a kink, so an index or a gradient has several right answers."""

    def __str__(self) -> str:
        shapes = listed(f"{name} {x.dtype}{list(x.shape)}" for name, x in self.arrays.items())
        return shapes + "".join(f", with {name} {each}" for name, each in self.layouts.items())

    def with_array(self, name: str, values: Array) -> "Inputs":
        return replace(self, arrays={**self.arrays, name: values})


@dataclass(frozen=True)
class Axis:
    """Sizes that keep their ratio, such as a head's and half of it. Most often there is one."""

    name: str
    sizes: tuple[int, ...]
    """The sizes as they are in the example."""
    multiple: int = 1
    """What their common divisor must stay a multiple of."""

    @property
    def step(self) -> int:
        return self.sizes[0] // math.gcd(*self.sizes) * self.multiple

    def length(self, sizes: Sizes) -> int:
        return sizes.get(self.sizes[0], self.sizes[0])

    def at(self, length: int) -> dict[int, int]:
        """The sizes for this length, rounded up to a valid one."""
        length = -(-length // self.step) * self.step
        return {size: size * length // self.sizes[0] for size in self.sizes}


class Resizer:
    def __init__(
        self,
        example: Example,
        reference: Callable[..., Any],
        results: Named,
        keep_sizes: Collection[int],
    ) -> None:
        self.example, self.unchecked = example, list[str]()
        self._shapes = [x.shape for x in (*example.arrays.values(), *results.values())]
        self.names: dict[int, str] = {}
        """For each size that may change, the name of the first axis that has it."""
        for name, x in example.arrays.items():
            for axis, size in enumerate(x.shape):
                self.names.setdefault(size, f"{name}.shape[{axis}]")
        self.indices: dict[str, Indices] = {}
        kept = {0, 1, *keep_sizes}  # a size of 1 may be broadcast
        for name, x in example.arrays.items():
            try:
                if x.dtype.kind in "iu" and (
                    found := find_indices(example, reference, name, self.names)
                ):
                    self.indices[name] = found
            except CallError as error:
                kept |= {size for size in self.names if size >= x.max()}
                self.unchecked.append(
                    f"sizes that {name} may index, since the reference fails on the host: {error}"
                )
        self.names = {size: self.names[size] for size in sorted(self.names.keys() - kept)}

    def shape(self, name: str, sizes: Sizes) -> Shape:
        return tuple(sizes.get(size, size) for size in self.example.arrays[name].shape)

    def elements(self, sizes: Sizes) -> int:
        """The elements in the largest input or result. A result's sizes follow equal inputs'."""
        return max(math.prod(sizes.get(size, size) for size in shape) for shape in self._shapes)

    def resized(self, sizes: Sizes, *, redraw: bool = False) -> Inputs:
        """The inputs at these sizes. One that changes gets new values, distributed as before.

        With `redraw`, so do all integers and masks, even ones that are all zeros.
        """
        arrays = dict(self.example.arrays)
        for name, x in self.example.arrays.items():
            shape, found = self.shape(name, sizes), self.indices.get(name)
            rng = self.example.rng(f"{name}{shape}")
            is_redrawn = redraw and name not in self.example.floats
            is_new = is_redrawn or shape != x.shape
            if found and (is_new or sizes.get(found.size, found.size) != found.size):
                arrays[name] = found.drawn(shape, sizes.get(found.size, found.size), rng)
            elif is_redrawn and (not x.any() or (x.dtype == bool and x.all())):
                arrays[name] = np.asarray(rng.integers(2, size=shape), x.dtype)
            elif is_new:
                pool = x if x.size <= _POOL else rng.choice(x.ravel(), _POOL)
                arrays[name] = resampled(pool, shape, rng)
        return Inputs(arrays, sizes)

    def cut(self, inputs: Inputs, smaller: Sizes, *, from_end: bool) -> Inputs:
        sizes, arrays = {**inputs.sizes, **smaller}, {}
        for name, x in inputs.arrays.items():
            arrays[name] = cropped(x, self.shape(name, sizes), from_end=from_end)
            if found := self.indices.get(name):
                size = sizes.get(found.size, found.size)
                arrays[name] = found.fitted(arrays[name], size, self.example.rng(name))
        return replace(inputs, arrays=arrays, sizes=sizes)

    def find_axes(self, accepts: Callable[[Axis, Sizes], bool]) -> list[Axis]:
        """For each size, the loosest rule whose next length is accepted."""
        axes, free, shortened = [], list(self.names), dict[int, int]()

        def holds(axis: Axis) -> bool:
            # Odd multiples of the step, which no stricter rule would give.
            short, longer = (
                (count | 1) * axis.step
                for count in (TILE // axis.step, axis.sizes[0] // axis.step + 1)
            )
            if self.elements({}) > _COSTLY:
                cut = axis.at(short) if short < axis.sizes[0] else {}
                if (shortened or cut) and accepts(axis, shortened | axis.at(longer) | cut):
                    shortened.update(cut)
                    return True
            return accepts(axis, axis.at(longer))

        while free:
            size = free.pop(0)
            for axis in self._rules(size, free):
                if holds(axis):
                    axes.append(axis)
                    free = [each for each in free if each not in axis.sizes]
                    break
        return axes

    def _rules(self, size: int, larger: Sequence[int]) -> Iterator[Axis]:
        related = [each for each in larger if each % size == 0]
        groups = dict.fromkeys([(size,), *((size, each) for each in related), (size, *related)])
        for group in groups:
            for multiple in dict.fromkeys(x for x in (*_MULTIPLES, size) if size % x == 0):
                yield Axis(self.names[size], group, multiple)
