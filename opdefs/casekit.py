"""The vocabulary in which ops write their cases, one case to a line.

A recipe makes float64 or complex128 values; the checker rounds them to the dtype under test.
"""

import math
from typing import Any

import numpy as np

from placeops.registry import (
    FLOAT_DTYPES,
    Array,
    Case,
    DType,
    Input,
    Output,
    Recipe,
    Shape,
    Split,
    TensorMeta,
    broadcast_shapes,
    float_info,
    is_complex,
    is_integral,
)

from .common.rounding import Sums, product_growth

__all__ = [
    "elementwise",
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


WIDE_RANGE = tuple(name for name in FLOAT_DTYPES if name != "float16")
"""The floats with at least the range of float32."""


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
    """A case in which some size is 0."""
    return Case(name, "empty", arguments)


def invalid(name: str, error: str, /, **arguments: Any) -> Case:
    """A call that must be refused with a message that holds the words in `error`."""
    return Case(name, "invalid", arguments, error=error)


def normal(*shape: int, mean: float = 0.0, std: float = 1.0) -> Recipe:
    """Normal values. Integers get a spread of at least 4, and a mask is True half the time."""

    def recipe(rng: Any, dtype: DType) -> Array:
        values = rng.standard_normal(shape)
        if is_complex(dtype):
            values = values + 1j * rng.standard_normal(shape)
        if is_integral(dtype):  # a narrow spread would give only zeros
            return np.rint(mean + max(std, 4) * (values if np.iinfo(dtype).min else np.abs(values)))
        return values > 0 if dtype.name == "bool" else mean + std * values

    return recipe


def uniform(*shape: int, low: float = -1.0, high: float = 1.0) -> Recipe:
    """Values spread evenly from `low` to `high`."""
    return lambda rng, dtype: rng.uniform(low, high, shape)


def full(*shape: int, value: float) -> Recipe:
    """The same value in every element."""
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


def elementwise(*inputs: str | Input) -> dict[str, Any]:
    """The arguments of `register_op` for an op on floats whose inputs broadcast to one `out`."""
    takes, gives = "Any shape.", "In the input's shape."
    if len(inputs) > 1:
        takes, gives = "Any shape; the inputs broadcast together.", "In the broadcast shape."
    slots = [Input(each, takes) if isinstance(each, str) else each for each in inputs]
    names = [slot.name for slot in slots]

    def infer_shape(*metas: TensorMeta | None, **attrs: Any) -> Shape:
        return broadcast_shapes(*(each.shape for each in metas if each))

    def split(*metas: TensorMeta | None, **attrs: Any) -> Split:
        """Axes are numbered from the last, as broadcasting aligns them."""
        axes = {name: range(-x.ndim, 0) for name, x in zip(names, metas, strict=True) if x}
        return Split(axes | {"out": max(axes.values(), key=len)})

    def shaped(first: Shape, others: Shape, **spread: float) -> dict[str, Recipe]:
        return {name: normal(*(others if k else first), **spread) for k, name in enumerate(names)}

    cases = [
        ordinary("matrix", **shaped((4, 32), (4, 32))),
        ragged("odd", **shaped((3, 7, 11), (7, 1), std=3)),
        ragged("scalar", **shaped((), ())),
        hard("near_zero", **shaped((19,), (19,), std=1e-4)),
        empty("no_elements", **shaped((2, 0), (2, 1))),
    ]
    return {
        "inputs": slots,
        "outputs": [Output("out", gives)],
        "dtypes": FLOAT_DTYPES,
        "infer_shape": infer_shape,
        "split": split,
        "cases": cases,
    }


def random_size(rng: Any, most: int) -> int:
    """A random size for `fuzz`: as often small as large, often near a power of two, rarely 0."""
    if rng.random() < 0.02:
        return 0
    size = int((most + 1) ** rng.random())
    if rng.random() < 0.3:
        return min(most, max(1, (1 << size.bit_length()) + int(rng.integers(-1, 2))))
    return size


def random_shape(rng: Any, rank: int, most_elements: int) -> tuple[int, ...]:
    """A random shape for `fuzz`, of this rank and with at most `most_elements` elements."""
    return tuple(random_size(rng, int(most_elements ** (1 / rank))) for _ in range(rank))


def one_of(rng: Any, *choices: Any) -> Any:
    """One of the choices at random, for `fuzz`."""
    return choices[rng.integers(len(choices))]


def summation_growth(terms: int, distinct: int | None = None) -> float:
    """How the rounding error of a sum of like signs grows, in the worst sound order: one by one.

    Different terms round independently, so their errors add like a random walk. Equal terms round
    the same way each time, so with few `distinct` values the growth is nearly linear.
    """
    return terms / math.sqrt(max(min(terms, distinct or terms), 1)) / 16


def sum_growth(terms: Array, axis: Any) -> Array:
    """`summation_growth` for each sum of these very terms, shaped as the sums with `keepdims`.

    It is that of different terms, unless some are equal, nearly equal, or too small to move the sum.
    """
    return Sums(terms, axis).growth()


def sum_error_scale(terms: Array, axis: Any, *, keepdims: bool = False) -> Array:
    """The error scale of `terms.sum(axis)`."""
    sums = Sums(terms, axis)
    growth, total = sums.growth(), np.abs(terms.sum(axis, keepdims=True))
    scale = np.abs(terms).sum(axis, keepdims=True) + growth * total
    # A sum that climbs and then cancels has rounded at the size that it reached.
    scale = np.maximum(scale, growth * sums.reach)
    return scale if keepdims else scale.squeeze(axis)


def product_error_scale(a: Array, b: Array) -> Array:
    """The error scale of `a @ b`."""
    rows, columns = Sums(a, -1), Sums(b, -2)
    sizes, total = np.abs(a) @ np.abs(b), np.abs(a @ b)
    return sizes + product_growth(rows, columns, total, sizes) * total
