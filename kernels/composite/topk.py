"""Batcher's bitonic network, in n log^2 k comparisons: a merge keeps only the first k of a run.

It sorts pairs of a key and a position, so no two are equal, and the result is stable.
"""

import math
from typing import Any

import numpy as np

from placeops.opdefs.primitives.common import arange
from placeops.opdefs.primitives.indexing import concat
from placeops.program import Tensor
from placeops.registry import is_inexact

_Pair = tuple[Tensor, Tensor]


def _power_of_two(at_least: int) -> int:
    """By comparisons, so that a symbolic size keeps one Program until it doubles."""
    return next(1 << k for k in range(63) if at_least <= 1 << k)


def _exchanged(pair: _Pair, width: int, *, mirrored: bool = False) -> _Pair:
    """Compares neighbouring runs of this width, and puts the smaller of each two in the first."""
    rows, length = pair[0].shape
    keys, ids = (x.reshape(rows, length // width // 2, 2, width) for x in pair)
    other_keys, other_ids = (x[:, :, ::-1, :: -1 if mirrored else 1] for x in (keys, ids))
    is_smaller = (keys < other_keys) | ((keys == other_keys) & (ids < other_ids))
    stays = is_smaller == np.array([[True], [False]])
    keys, ids = keys.where(stays, other_keys), ids.where(stays, other_ids)
    return keys.reshape(rows, length), ids.reshape(rows, length)


def _first_halves(x: Tensor, width: int) -> Tensor:
    rows, length = x.shape
    return x.reshape(rows, length // width // 2, 2, width)[:, :, 0].reshape(rows, length // 2)


def _ascending(x: Tensor, length: int, largest: bool) -> _Pair:
    """Keys whose smallest are wanted, and their positions modulo `length`, padded to that."""
    (rows, size), is_float = x.shape, is_inexact(x.dtype)
    top = math.inf if is_float else int(np.iinfo(x.dtype).max)
    keys = (-x if is_float else -1 - x) if largest else x
    ids = arange(x, 0, size, dtype="int32").broadcast_to(x.shape)
    if is_float:  # a NaN becomes an infinity whose position lies beyond all others
        sign = -1 if largest else 1
        keys, ids = keys.where(x == x, sign * top), ids.where(x == x, ids + sign * length)
    padding = rows, length - size
    keys = concat([keys, x.constant(top).broadcast_to(padding)], 1)
    return keys, concat([ids, ids.full(2 * length, padding)], 1)


def topk(
    ctx: Any, x: Tensor, *, k: int, axis: int, largest: bool, sorted: bool, dtype: str
) -> _Pair:
    others = [each for each in range(x.ndim) if each != axis]
    batch, size = [x.shape[each] for each in others], x.shape[axis]
    length, kept, width = _power_of_two(size), _power_of_two(k), 1
    pair = _ascending(x.transpose(*others, axis).reshape(math.prod(batch), size), length, largest)
    while width < pair[0].shape[1]:
        pair, step = _exchanged(pair, width, mirrored=True), width
        if width == kept:
            pair = _first_halves(pair[0], width), _first_halves(pair[1], width)
        while step := step // 2:
            pair = _exchanged(pair, step)
        width = min(2 * width, kept)
    indices = (pair[1][:, :k] % length).reshape(*batch, k)
    indices = indices.transpose(*range(axis), x.ndim - 1, *range(axis, x.ndim - 1))
    return ctx.run_op("placeops::take_along_axis", x, indices, axis=axis), indices
