"""How the roundings of a sum line up, when its terms are added one by one.

Each addition rounds its term to the grid of the running sum. Independent roundings of n terms
add up like √n roundings that go the same way. The counts here are in that unit, from √n to n.
"""

import copy
import math
from typing import Any

import numpy as np

from placeops.registry import Array, is_complex

SHORT = 16
"""In any order, this many terms are off by less than 8 eps of their magnitudes' sum."""
_EPS32, _EPS64 = 2.0**-23, 2.0**-52
_CHANCE = 3
"""n random unit vectors add up to over 3√n once in 8,000 times."""
_MARGIN = 1.25
"""On a measured count, since a kernel computes its own terms and these differ a little."""
_BLOCK = 2**16
"""Elements to work on at once, so that the many passes stay in the cache."""


class Sums:
    """The sums of `terms` along `axis`. Each field is shaped as they are with `keepdims`."""

    reach: Array
    """The largest sum of consecutive terms, which a running sum from either end stays within."""
    alike: Array
    """The count from terms that are equal, or closer than the grid."""
    dropped: Array
    """The count from terms that are small beside the running sum, from either end."""
    seen: Array
    """The count that the worst prefix of a float32 sum in order does show."""

    def __init__(self, terms: Array, axis: Any) -> None:
        axes = range(terms.ndim) if axis is None else [k % terms.ndim for k in np.ravel(axis)]
        shape = [1 if k in axes else size for k, size in enumerate(terms.shape)]
        self.length = length = math.prod(terms.shape[k] for k in axes)
        fields = np.zeros((4, math.prod(shape)))
        fields[1] = math.sqrt(length)
        if length > SHORT and terms.size:
            rows = np.moveaxis(terms, sorted(axes), range(-len(axes), 0)).reshape(-1, length)
            step = max(_BLOCK // length, 1)
            with np.errstate(all="ignore"):
                for part in (rows.real, rows.imag) if is_complex(rows.dtype) else (rows,):
                    for start in range(0, len(rows), step):
                        block = fields[:, start : start + step]
                        np.maximum(block, _measure(part[start : start + step]), out=block)
        self.reach, self.alike, self.dropped, self.seen = fields.reshape(4, *shape)

    def worst(self) -> "Sums":
        """One sum with the largest of each field."""
        worst = copy.copy(self)
        worst.reach, worst.alike, worst.dropped, worst.seen = (
            x.max(initial=0) for x in (self.reach, self.alike, self.dropped, self.seen)
        )
        return worst

    def growth(self) -> Array:
        """A rounding is at most eps / 2 of the reach, a sixteenth of the 8 eps that a scale gets."""
        count = np.maximum(np.maximum(self.alike, self.dropped), self.seen)
        return np.minimum(count, self.length) / 16


def product_growth(left: Sums, right: Sums, total: Array, sizes: Array) -> Array:
    """The growth of sums of products, from their factors, since the terms are too many to form."""
    # Products are alike only where both factors are, but one small factor makes a small product.
    # What is dropped adds up only as far as the signs agree.
    dropped = np.maximum(left.dropped, right.dropped) * (total / np.where(sizes > 0, sizes, 1))
    return np.fmax(np.minimum(left.alike, right.alike), np.minimum(dropped, left.length)) / 16


def _measure(rows: Array) -> tuple[Array, Array, Array, Array]:
    rows = np.array(rows, np.float64, order="C")
    top = np.maximum(rows.max(1), -rows.min(1))
    if not np.isfinite(top).all():
        rows[~np.isfinite(rows)] = 0
        top = np.abs(rows).max(1)
    # A power of two brings any row into float32's range, and changes no rounding.
    unit = np.ldexp(1.0, np.maximum(np.frexp(top)[1] - 1, -1022))
    rows *= 1 / unit[:, None]
    narrow = rows.astype(np.float32)
    prefixes = np.cumsum(narrow, 1, np.float64)
    reach = prefixes.max(1, initial=0) - prefixes.min(1, initial=0)
    grid = _EPS32 * np.where(reach > 0, reach, 1)
    seen = np.abs(prefixes - np.cumsum(narrow, 1)).max(1) / (grid / 2)

    steps = narrow * (1 / grid).astype(np.float32)[:, None]
    halves = 2 * np.abs(steps)
    running = (prefixes * (_EPS32 / grid)[:, None]).astype(np.float32)
    dropped = np.maximum(
        _drift(steps, running), _drift(steps, running[:, -1:] - running + steps * _EPS32)
    )
    if (is_tiny := halves < _EPS64 / _EPS32).any():  # the kernel may as well be a float64 one
        dropped_wide = np.einsum("ij,ij->i", halves, is_tiny) * (_EPS32 / _EPS64)
        dropped = np.maximum(dropped, dropped_wide)
        narrow[is_tiny] = 0
    alike = np.maximum(_nearly_equal(rows, grid, np.minimum(halves, 1)), _equal(narrow))
    return reach * unit, alike, _MARGIN * dropped, _MARGIN * seen


def _drift(steps: Array, running: Array) -> Array:
    """The count on the coarsest grid that each term may meet. `running` is a share of the reach."""
    local = steps / running
    errors = np.where(np.abs(local) < 8, (local - np.rint(local)) * running, 0)
    # Larger terms walk at random. The √n is for a steady climb, on which this comes to 0.7 √n.
    walk = 1.2 * np.sqrt(np.einsum("ij,ij->i", running, running))
    return np.hypot(2 * errors.sum(1), walk)


def _equal(rows: Array) -> Array:
    """√Σm², where m terms share each value and so round the same way. Adding 0 rounds nothing."""
    rows = np.sort(rows, 1)
    repeats = np.zeros(rows.shape, bool)
    repeats[:, 1:] = (rows[:, 1:] == rows[:, :-1]) & (rows[:, 1:] != 0)
    edges = np.flatnonzero(np.diff(repeats.ravel(), append=False))
    starts, counts = edges[::2], edges[1::2] - edges[::2] + 1.0
    pairs = np.bincount(starts // rows.shape[1], counts * (counts - 1), len(rows))
    return np.sqrt(rows.shape[1] + pairs)


def _nearly_equal(rows: Array, grid: Array, weights: Array) -> Array:
    """How many terms lie at the same place between two points of the grid, beyond chance.

    With that place as an angle, the count is the length of a sum of unit vectors. Unlike a
    measured error, it stays the same if a kernel scales or reorders the terms.
    """
    found, chance = np.zeros(len(rows)), math.sqrt(rows.shape[1])
    # Two clusters may lie opposite each other on one grid, but hardly on both.
    for spacing in (1, 0.618):
        turns = rows * (1 / (spacing * grid))[:, None]
        turns -= np.rint(turns)
        angles = turns.astype(np.float32) * np.float32(2 * np.pi)
        parts = (np.einsum("ij,ij->i", weights, each(angles)) for each in (np.cos, np.sin))
        found = np.maximum(found, np.hypot(*parts))
    return found * np.clip(found / chance - _CHANCE, 0, 1)
