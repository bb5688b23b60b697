"""The elements of a result that have more than one right value, whatever the limit."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from placeops.registry import Array, is_inexact

from ..samples import widen

Evaluate: TypeAlias = Callable[[Mapping[str, Array]], Mapping[str, Array]]

VALUES, TIED, SPECIAL = "values", "tied", "special"
"""The kinds of case with derived values: any; ones that tie or lie on a kink; and NaN or inf."""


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

    must_spread = ~np.isfinite(exact) & depends_on(lambda special: special)
    if not any(np.isnan(x).any() for x in inputs.values()):
        must_spread &= ~np.isnan(exact)  # inf * 0 is NaN, and its limit is as right
    may_spread = depends_on(rows)
    for x in inputs.values():
        may_spread = may_spread | (~np.isfinite(x) if x.shape == exact.shape else False)
    return np.where(np.isfinite(exact), may_spread & np.isnan(actual), ~must_spread)


def tied_indices(
    name: str, actual: Array, exact: Array, inputs: Mapping[str, Array], evaluate: Evaluate
) -> Array:
    """Where an index differs from the reference's, and picks an equal value, as in a top-k.

    A result indexes an input's axis if it picks the same values once that axis is reversed.
    """
    for key, x in inputs.items():
        for axis in range(x.ndim if is_inexact(x.dtype) else 0):
            shape = (*x.shape[:axis], -1, *x.shape[axis + 1 :])
            if exact.shape != (*x.shape[:axis], *x.shape[axis + 1 :]) and not (
                exact.ndim == x.ndim and all(n in (-1, m) for n, m in zip(shape, exact.shape))  # noqa: B905
            ):
                continue
            with contextlib.suppress(Exception):  # they are not indices along this axis
                flipped = np.array(np.flip(x, axis))
                again = evaluate({**inputs, key: flipped})[name].reshape(shape)
                own, right = actual.reshape(shape), exact.reshape(shape)
                for measure in (np.positive, np.abs):
                    picked = np.take_along_axis(measure(x), right, axis)
                    if (picked == np.take_along_axis(measure(flipped), again, axis)).all() and (
                        (again != right).any() and right.min() >= 0
                    ):
                        inside = own.clip(0, x.shape[axis] - 1)
                        is_tied = np.take_along_axis(measure(x), inside, axis) == picked
                        # No index may come twice.
                        is_set = (np.diff(np.sort(own, axis), axis=axis) != 0).all(
                            axis, keepdims=True
                        )
                        return (is_tied & is_set & (own == inside)).reshape(exact.shape)
    return np.zeros(exact.shape, bool)
