"""Strided views as few axes as possible, and the fields of offsets.cuh. Needs no CuPy."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from placeops.registry import Shape

MAX_RANK = 32


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """In elements, one for each operand."""


def broadcast_strides(shape: Shape, to: Shape) -> tuple[int, ...]:
    """The strides that show a row-major array in the shape `to`."""
    own = (0 if size == 1 else math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
    return (0,) * (len(to) - len(shape)) + tuple(own)


def coalesce(shape: Shape, *strides: Sequence[int]) -> list[Axis]:
    """The axes, innermost first, without those of size 1 and merged where every operand allows.

    There is always at least one.
    """
    axes: list[Axis] = []
    for size, *steps in reversed(list(zip(shape, *strides, strict=True))):
        if size == 1:
            continue
        if axes and steps == [axes[-1].size * each for each in axes[-1].strides]:
            axes[-1] = Axis(axes[-1].size * size, axes[-1].strides)
        else:
            axes.append(Axis(size, tuple(steps)))
    return axes or [Axis(1, (0,) * len(strides))]


def offset_calculator(axes: Sequence[Axis]) -> dict[str, Any]:
    """The fields of an OffsetCalculator."""
    axes = axes or [Axis(1, ())]
    return {
        "rank": len(axes),
        "sizes": [axis.size for axis in axes],
        "strides": [axis.strides for axis in axes],
    }
