"""Proves that a mask is a triangle from how it is built, since its size may not be known."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.registry import Trait, always_equal, is_symbolic

from ..editor import Value, same_shape
from ..folding import evaluate
from .movement import unexpanded
from .patterns import canonical_op

_MAX_DEPTH = 8
_ORDERINGS = ("less", "less_equal", "greater_than", "greater_equal")


def sides_of(x: Value, depth: int = _MAX_DEPTH) -> NDArray[Any] | None:
    """[a, b], if each matrix of x has a on and below its diagonal, and b above."""
    if x.constant:
        return _sides_of_array(np.atleast_2d(x.constant.array())) if x.size else None
    op, inputs, attrs = canonical_op(x)
    if not (depth and (call := x.producer)):
        return None
    if op in ("full", "full_like"):
        numbers = {**attrs, "shape": (2,)}
        like = [np.zeros((), x.dtype)] * len(inputs)
        return None if is_symbolic(numbers) else _evaluated(x, like, numbers)
    if op in ("tril", "triu") and always_equal(attrs["diagonal"], int(op == "triu")):
        sides = sides_of(inputs[0], depth - 1)
        kept = [op == "tril", op == "triu"]
        return None if sides is None else np.where(kept, sides, np.zeros_like(sides))
    if op == "slice" and all(always_equal(k, 0) for k in attrs["starts"]):
        is_leading = all(always_equal(k, 1) for k in attrs["strides"] or ())
        return sides_of(inputs[0], depth - 1) if is_leading else None
    if op in ("reshape", "expand"):
        return _sides_within(inputs[0], x, depth - 1)
    if not op or Trait.ELEMENTWISE not in call.op.traits or is_symbolic(dict(call.attrs)):
        return None
    inputs = x.editor.inputs(call)
    if op in _ORDERINGS and all(ranges := [_range_along(each, x) for each in inputs]):
        (first, a), (second, b) = filter(None, ranges)
        # An ordering changes once along a row, which must be just after the diagonal.
        pairs = np.array([[a, a + (first == -1)], [b, b + (second == -1)]], np.int64)
        sides = _evaluated(x, pairs, attrs)
        return sides if first != second and sides[0] != sides[1] else None
    operands = []
    for each in inputs:
        if (sides := _sides_within(each, x, depth - 1)) is None:
            return None
        operands.append(sides)
    return _evaluated(x, operands, call.attrs)


def _evaluated(x: Value, arrays: Any, attrs: Any) -> NDArray[Any]:
    assert x.producer
    result: NDArray[Any] = next(iter(evaluate(x.producer.op, arrays, attrs).values()))
    return result


def _sides_of_array(array: NDArray[Any]) -> NDArray[Any] | None:
    sides = array.ravel()[[0, min(1, array.shape[-1] - 1)]]
    return (
        sides
        if (array == np.where(np.tri(*array.shape[-2:], dtype=np.bool_), *sides)).all()
        else None
    )


def _sides_within(x: Value, whole: Value, depth: int) -> NDArray[Any] | None:
    """A triangle stays one only if its last two axes do. A fill always does."""
    sides = sides_of(x, depth)
    is_kept = always_equal(x.shape[-2:], whole.shape[-2:])
    return sides if sides is None or is_kept or sides[0] == sides[1] else None


def _range_along(x: Value, whole: Value) -> tuple[int, int] | None:
    """(axis, start), if x counts up by 1 along the rows (-2) or columns (-1) of the whole."""
    x = unexpanded(x)
    axes = [k - x.ndim for k, size in enumerate(x.shape) if not always_equal(size, 1)]
    if axes not in ([-1], [-2]) or not same_shape((x.size,), (whole.shape[axes[0]],)):
        return None
    start = 0
    for _ in range(_MAX_DEPTH):
        op, inputs, attrs = canonical_op(x)
        if x.dtype.itemsize < 4:  # which may not hold every position
            break
        if op == "arange" and always_equal(attrs["step"], 1):
            start += 0 if attrs["end"] is None else attrs["start"]
            return (
                None if is_symbolic(start) or start % 1 or abs(start) > 2**16 else (axes[0], start)
            )
        if op == "add" and inputs[1].constant and inputs[1].size == 1:
            if (step := inputs[1].constant.array().item()) not in (-1, 0, 1):
                break
            start += step
        elif op not in ("reshape", "cast"):
            break
        x = inputs[0]
    return None
