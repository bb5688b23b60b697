"""Infers the valid range of an integer input, from what the reference makes of other values.

The reference runs on the host for this, since an index out of range would end a CUDA context.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import Array, Shape, is_inexact, is_integral

from ..cases.derived import seeded
from ..cases.lengths import repeated, resampled
from ..cases.resize import Dim, Domain, Lengths, Resizer
from ..cases.values import with_input
from ..samples import Sample, widen
from .example import Example


def forward(sample: Any, *, host: bool = False) -> dict[str, Array]:
    """The reference's outputs for a FunctionSample."""
    example: Example = sample.example
    return example.run(example.reference, sample.widened(), tracks=False, host=host).results


def forward_bits(sample: Sample, *, host: bool = False) -> bytes | None:
    """None if the reference refuses the call."""
    with contextlib.suppress(Exception):
        return b"".join(x.tobytes() for x in forward(sample, host=host).values())
    return None


def must_differ(sample: Sample, name: str) -> bool:
    """Are these distinct indices of a scatter, whose order would matter if they repeated?"""
    x = sample.inputs[name]
    if not is_integral(x.dtype) or x.ndim != 1 or not 1 < x.size == np.unique(x).size:
        return False

    def minds_order(indices: Array) -> bool:
        given = with_input(sample, name, indices)
        along = {k: np.flatnonzero(np.equal(y.shape, x.size)) for k, y in given.inputs.items()}
        turned = {k: np.flip(y, tuple(along[k])).copy() for k, y in given.inputs.items()}
        calls = (forward(each, host=True) for each in (given, replace(given, inputs=turned)))
        pairs = zip(*(each.values() for each in calls), strict=True)
        return not all(np.allclose(widen(a), widen(b), equal_nan=True) for a, b in pairs)

    with contextlib.suppress(Exception):
        return not minds_order(x) and minds_order(np.full_like(x, x[0]))
    return False


def _size(tensors: Any, dim: Dim) -> int:
    return int(tensors[dim[0]].shape[dim[1]])


def _new_values(values: Array, shape: Shape) -> Array:
    """Distinct floats, so that a result shows which of them were read."""
    if values.shape == shape or not is_inexact(values.dtype):
        return repeated(values, shape)
    return resampled(values, shape, seeded(0, ""))


class Integers:
    def __init__(self, resizer: Resizer, name: str) -> None:
        self._resizer, self._name, self._inputs = resizer, name, resizer.sample.inputs
        self._values = values = self._inputs[name]
        self._top, self._most = int(values.max()), int(np.iinfo(values.dtype).max)
        self.may_count = self._top >= 0 and np.unique(values[values < 0]).size < 2
        """Indices and lengths have at most one negative value, such as a label to ignore."""
        self.may_be_lengths = bool(values.ndim < 2 and values.min() > 0 and self._top > 4)

    def within(self, dims: Sequence[Dim], *, grows: bool = False) -> Domain:
        """The values that are within each of these sizes that the example's were within."""
        top, inputs = self._top, self._inputs
        start = int(self._values[self._values >= 0].min(initial=max(top, 0)))
        above = [dim for dim in dims if _size(inputs, dim) >= top > 0 and dim[0] != self._name]

        def domain(call: SimpleNamespace) -> range:
            most = min(
                (_size(vars(call), x) - (_size(inputs, x) > top) for x in above), default=top
            )
            most = max(most, 1) if grows else min(most, top)
            return range(min(start, most), most + 1)

        return domain

    def is_data(self, *, has_floats: bool) -> bool:
        """A few wide integers beside floats are more likely counts or positions."""
        is_narrow = self._values.itemsize <= 2
        may_be = is_narrow or self._values.ndim > 1 or not has_floats
        return (
            may_be and self._result(self._most if is_narrow else 4 * self._top + 64, {}) is not None
        )

    def bound(self, *, is_verified: bool) -> Domain | None:
        """The values below a size, or below a product of two, as a paged cache's lengths are.

        A size may be equal to the bound by chance, so if `is_verified`, twice the size is tried.
        """
        inputs, top = self._inputs, self._top

        def holds(dims: tuple[Dim, ...]) -> bool:
            stop, links = product(inputs, dims), self._resizer.links
            if not (top <= stop <= self._most + 1 and self._ends_at(stop, {})):
                return False
            doubled = [{x: 2 * x.size} for x in links if set(x.dims) & set(dims)]
            is_tried = is_verified and 2 * stop <= self._most
            return not is_tried or all(self._ends_at(2 * stop, each) for each in doubled)

        def product(tensors: Any, dims: Sequence[Dim]) -> int:
            return math.prod(_size(tensors, dim) for dim in dims)

        every = [(name, axis) for name, x in inputs.items() for axis in range(x.ndim)]
        axes: list[Dim] = [*{_size(inputs, dim): dim for dim in reversed(every)}.values()]
        choices = [*itertools.combinations(axes, 1), *itertools.combinations(axes, 2)]
        dims = next(
            filter(holds, sorted(choices, key=lambda x: (len(x), product(inputs, x)))), None
        )
        if dims is None:
            return None
        # A length is not 0, and may equal its bound. Only the example can vouch for the latter.
        stop = product(inputs, dims)
        is_length = top == stop or self._result(stop, {}) not in (None, self._result(stop - 1, {}))
        start, extra = int(is_length and self._values.min() > 0), int(top == stop)
        return lambda call: range(start, max(product(vars(call), dims) + extra, start + 1))

    def _ends_at(self, stop: int, lengths: Lengths) -> bool:
        """Does the reference take the values below this, and fail, clamp or wrap beyond it?"""
        last, beyond = (self._result(x, lengths) for x in (max(stop - 1, self._top), stop + 1))
        if last is None or beyond is None:
            return last is not None
        is_read = stop < 2 or last != self._result(stop - 2, lengths)
        return is_read and beyond in (self._result(stop + 2, lengths), self._result(1, lengths))

    def _result(self, value: int, lengths: Lengths) -> bytes | None:
        """The reference's outputs, if any, with this in place of the largest value."""
        if value > self._most:
            return None
        sample = self._resizer.resized(self._resizer.sample, lengths, _new_values)
        x = sample.inputs[self._name]
        moved = np.where(x == x.max(), x.dtype.type(value), x)
        return forward_bits(with_input(sample, self._name, moved), host=True)
