"""The vocabulary in which ops write their cases, one case to a line.

A recipe makes float64 or complex128 values; the checker rounds them to the dtype under test.
"""

import math
from typing import Any

import numpy as np

from placeops.registry import Array, Case, DType, Recipe, float_info

__all__ = [
    "empty",
    "full",
    "hard",
    "invalid",
    "normal",
    "one_of",
    "ordinary",
    "planted",
    "product_error_scale",
    "ragged",
    "random_shape",
    "random_size",
    "sum_error_scale",
    "summation_growth",
    "toward_limit",
    "uniform",
]


def ordinary(name: str, /, **arguments: Any) -> Case:
    """Smooth, well-scaled input in round sizes. Finite differences apply."""
    return Case(name, "ordinary", arguments)


def ragged(name: str, /, **arguments: Any) -> Case:
    """Ordinary values in sizes that fit no vector, warp or tile. Finite differences apply."""
    return Case(name, "ragged", arguments)


def hard(name: str, /, **arguments: Any) -> Case:
    """Values that break a careless formula."""
    return Case(name, "hard", arguments)


def empty(name: str, /, **arguments: Any) -> Case:
    """Some size is 0."""
    return Case(name, "empty", arguments)


def invalid(name: str, error: str, /, **arguments: Any) -> Case:
    """A call that must be refused with a message that holds the words in `error`."""
    return Case(name, "invalid", arguments, error=error)


def normal(*shape: int, mean: float = 0.0, std: float = 1.0) -> Recipe:
    def recipe(rng: Any, dtype: DType) -> Array:
        values = rng.standard_normal(shape)
        if dtype.kind == "c":
            values = values + 1j * rng.standard_normal(shape)
        return mean + std * values

    return recipe


def uniform(*shape: int, low: float = -1.0, high: float = 1.0) -> Recipe:
    return lambda rng, dtype: rng.uniform(low, high, shape)


def full(*shape: int, value: float) -> Recipe:
    return lambda rng, dtype: np.full(shape, value, np.float64)


def planted(recipe: Recipe, index: Any, value: float) -> Recipe:
    """Another recipe's values, with `value` written at `index`."""

    def plant(rng: Any, dtype: DType) -> Array:
        values = recipe(rng, dtype)
        values[index] = value
        return values

    return plant


def toward_limit(recipe: Recipe, power: float) -> Recipe:
    """Another recipe's values times the dtype's largest number to a power between -1 and 1."""
    return lambda rng, dtype: recipe(rng, dtype) * float(float_info(dtype).max) ** power


def random_size(rng: Any, most: int) -> int:
    """For `fuzz`: small sizes as often as large ones, often beside a power of two, rarely 0."""
    if rng.random() < 0.02:
        return 0
    size = int((most + 1) ** rng.random())
    if rng.random() < 0.3:
        return min(most, max(1, (1 << size.bit_length()) + int(rng.integers(-1, 2))))
    return size


def random_shape(rng: Any, rank: int, most_elements: int) -> tuple[int, ...]:
    return tuple(random_size(rng, int(most_elements ** (1 / rank))) for _ in range(rank))


def one_of(rng: Any, *choices: Any) -> Any:
    return choices[rng.integers(len(choices))]


def summation_growth(terms: int, distinct: int | None = None) -> float:
    """How the rounding error of a sum of like signs grows, in the worst sound order: one by one.

    Different terms round independently, so their errors add like a random walk. Equal terms round
    the same way each time, so with few `distinct` values the growth is nearly linear.
    """
    return terms / math.sqrt(max(min(terms, distinct or terms), 1)) / 16


def sum_error_scale(terms: Array, axis: Any, *, keepdims: bool = False) -> Array:
    """The error scale of `terms.sum(axis)`."""
    total = np.abs(terms.sum(axis, keepdims=keepdims))
    growth = summation_growth(terms.size // max(total.size, 1), np.unique(terms).size)
    return np.abs(terms).sum(axis, keepdims=keepdims) + growth * total


def product_error_scale(a: Array, b: Array) -> Array:
    """The error scale of `a @ b`."""
    growth = summation_growth(a.shape[-1], np.unique(a).size * np.unique(b).size)
    return np.abs(a) @ np.abs(b) + growth * np.abs(a @ b)
