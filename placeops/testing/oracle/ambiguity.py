"""The elements of a result that have more than one right value, whatever the limit."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from placeops.registry import Array, Shape

from ..samples import widen

Evaluate: TypeAlias = Callable[[Mapping[str, Array]], Mapping[str, Array]]

HARD_KINDS = VALUES, KINKED, TIED, SPECIAL = "values", "kinked", "tied", "special"
"""The kinds of case with derived values: any; zeros, where a gradient need only be finite; ties and
empty rows, where any float need only be; and NaN or infinity."""


def undefined(exact: Array, inputs: Mapping[str, Array]) -> Array:
    """Where derived values have left the reference's domain, or overflowed it even in float64."""
    is_masked = not all(np.isfinite(x).all() for x in inputs.values())
    return np.isnan(exact) if is_masked else ~np.isfinite(exact)


def open_to_specials(
    name: str, actual: Array, exact: Array, inputs: Mapping[str, Array], evaluate: Evaluate
) -> Array:
    """Where a NaN or an infinity among the inputs leaves this result open.

    Whether 0 * NaN is formed depends on the spelling. So a NaN must spread only to the elements
    that depend on its input, and it may spread to all that its row feeds.
    """

    def depends_on(chosen: Callable[[Array], Array]) -> Array:
        def result(factor: float) -> Array:
            changed = dict(inputs)
            for key, x in inputs.items():
                if (special := ~np.isfinite(x)).any():
                    large = factor * (1 + 2 * np.abs(x[~special]).max(initial=0))
                    varied = large * np.linspace(1, 2, x.size).reshape(x.shape)
                    changed[key] = np.where(chosen(special), varied, x)
            return widen(evaluate(changed)[name])

        with contextlib.suppress(Exception):  # the reference may refuse those values
            return result(1) != result(-0.5)
        return np.ones(exact.shape, bool)

    def rows(special: Array) -> Array:
        return special.any(tuple(range(special.ndim > 1, special.ndim)), keepdims=True)

    depends, may_spread = depends_on(lambda special: special), depends_on(rows)
    for x in inputs.values():
        may_spread = may_spread | (~np.isfinite(x) if x.shape == exact.shape else False)
    must_spread = ~np.isfinite(exact) & depends
    if not any(np.isnan(x).any() for x in inputs.values()):
        must_spread &= ~np.isnan(exact)  # inf * 0 is NaN, and its limit is as right
        if not np.isnan(exact).any():  # then a limit, such as relu's at -inf, must be reached
            may_spread = may_spread & ~depends
    return np.where(np.isfinite(exact), may_spread & np.isnan(actual), ~must_spread)


def tied_indices(
    name: str, actual: Array, exact: Array, inputs: Mapping[str, Array], evaluate: Evaluate
) -> tuple[Array, Array] | None:
    """Where an index picks a value equal to the reference's, as in a 16-bit top-k; and where it is
    among indices that repeat, which no tie excuses. None if the result holds no indices."""
    for key, x in inputs.items():

        def indices(values: Array, key: str = key) -> Array:
            return evaluate({**inputs, key: values})[name]

        for axis in range(x.ndim if x.dtype == np.float64 else 0):
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            if exact.shape in (before + after, before + exact.shape[axis : axis + 1] + after):
                with contextlib.suppress(Exception):  # they are no indices along this axis
                    own, right = (each.reshape(*before, -1, *after) for each in (actual, exact))
                    if (keys := _sort_keys(x, axis, right.shape, indices)) is not None:
                        is_tied, repeats = _ties(keys, axis, own, right)
                        return is_tied.reshape(exact.shape), repeats.reshape(exact.shape)
    return None


def _sort_keys(
    x: Array, axis: int, shape: Shape, indices: Callable[[Array], Array]
) -> Array | None:
    """The values by which the reference picks along this axis; None if it does not.

    It does if its indices follow distinct values when those move on by one place.
    """
    distinct = np.random.default_rng(0).standard_normal(x.shape)
    distinct = distinct if (x < 0).any() else np.abs(distinct)
    first, moved = (indices(np.roll(distinct, k, axis)).reshape(shape) for k in (0, 1))
    if (
        x.shape[axis] < 2
        or (np.sort(moved, axis) != np.sort((first + 1) % x.shape[axis], axis)).any()
    ):
        return None
    return np.abs(x) if (indices(-distinct).reshape(shape) == first).all() else x


def _ties(keys: Array, axis: int, own: Array, right: Array) -> tuple[Array, Array]:
    inside = own.clip(0, keys.shape[axis] - 1)
    is_equal = np.take_along_axis(keys, inside, axis) == np.take_along_axis(keys, right, axis)
    repeats = (np.diff(np.sort(own, axis), axis=axis) == 0).any(axis, keepdims=True)
    return is_equal & ~repeats & (own == inside), np.broadcast_to(repeats, own.shape)
