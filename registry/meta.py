"""A tensor's shape and dtype without its data, and arithmetic on sizes that may be unknown."""

import itertools
import math
import operator
from abc import ABC
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .dtypes import DType, as_dtype
from .errors import InvalidArgumentError, brief, require
from .sizes import Size, localized

Shape: TypeAlias = tuple[int, ...]
"""A tensor's sizes."""
Array: TypeAlias = Any
"""Any back end's array. All that the registry reads of one is `.shape` and `.dtype`."""

UNKNOWN = -1
"""A size that is not known yet. Only InferShape sees one."""


class SymbolicSize(ABC):  # noqa: B024 - other libraries' classes are registered with it
    """An integer of a compiler, such as torch's SymInt. InferShape computes with it as it is."""


def is_integer(value: object) -> bool:
    """Is it a Python or NumPy integer, or a compiler's symbolic size? A bool is not."""
    if isinstance(value, int | np.integer):
        return not isinstance(value, bool | np.timedelta64)
    return isinstance(value, SymbolicSize)


def as_integer(value: Any) -> Any:
    """A Python int, unless it is symbolic."""
    if type(value) is int or type(value) is Size:
        return localized(value)
    return value if isinstance(value, SymbolicSize) else int(value)


@dataclass(frozen=True, init=False, repr=False, slots=True)
class TensorMeta:
    """What InferShape sees and returns. A size of -1 is unknown."""

    shape: Shape
    dtype: DType

    def __init__(self, shape: Iterable[int], dtype: Any) -> None:
        for size in shape if type(shape) is tuple else [None]:
            if type(size) is not int or size < UNKNOWN:
                shape = _checked_shape(shape)
                break
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", as_dtype(dtype))

    @classmethod
    def of(cls, array: Array) -> "TensorMeta":
        return cls(array.shape, array.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"TensorMeta({self.shape}, {self.dtype})"


def _checked_shape(shape: Iterable[int]) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Iterable) else None
    if sizes is None or not all(is_integer(size) and size >= UNKNOWN for size in sizes):
        raise InvalidArgumentError(
            f"a shape is a sequence of sizes, with -1 for unknown; got {brief(shape)}."
        )
    return tuple(map(as_integer, sizes))


def metas_of(arrays: Iterable[Array]) -> tuple[TensorMeta | None, ...]:
    return tuple(None if array is None else TensorMeta.of(array) for array in arrays)


def product(sizes: Sequence[int]) -> int:
    """The product of sizes: unknown if one is, unless another is 0."""
    return UNKNOWN if UNKNOWN in sizes and 0 not in sizes else abs(math.prod(sizes))


def sizes_agree(a: int, b: int) -> bool:
    """Are they equal, or is either unknown?"""
    return UNKNOWN in (a, b) or a == b


def shapes_agree(a: Shape, b: Shape) -> bool:
    """Do they have the same rank, and sizes that agree?"""
    return len(a) == len(b) and all(map(sizes_agree, a, b))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcasting. An unknown size beside a known one above 1 must be that size or 1."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        known = [size for size in sizes if size not in (1, UNKNOWN)]
        if any(size != known[0] for size in known):
            named = " and ".join(map(str, shapes))
            raise InvalidArgumentError(f"the shapes {named} do not broadcast.")
        result.append(known[0] if known else min(sizes))
    return tuple(reversed(result))


def slice_span(size: int, item: slice) -> tuple[int, int, int]:
    """The first position, the count and the step of `range(size)[item]`. Sizes stay symbolic."""
    step = 1 if item.step is None else operator.index(item.step)
    require(step, "the step of a slice must not be 0.")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        index: int = as_integer(bound) if is_integer(bound) else operator.index(bound)
        if index < 0:
            return index + size if index + size >= low else low
        return index if index <= high else high

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = clamped(item.start, first), clamped(item.stop, last)
    count = (stop - start + step - (1 if step > 0 else -1)) // step
    return start, count if count >= 0 else 0, step


def require_rank(name: str, tensor: TensorMeta, *, at_least: int) -> None:
    """Refuse a tensor with too few axes. `name` is for the message."""
    require(
        tensor.ndim >= at_least,
        f"{name} must have rank {at_least} or more, got shape {tensor.shape}.",
    )


def require_shape(name: str, tensor: TensorMeta, shape: Shape, why: str) -> Shape:
    """Check a tensor's shape, and return it with each size that either side knows."""
    require(
        shapes_agree(tensor.shape, shape),
        f"{name} must have shape {shape} ({why}), got {tensor.shape}.",
    )
    return tuple(b if a == UNKNOWN else a for a, b in zip(tensor.shape, shape, strict=True))
