"""The fields of offsets.cuh. Needs no CuPy."""

from collections.abc import Sequence
from typing import Any

from placeops.kernels.common import Axis

MAX_RANK = 32


def offset_calculator(axes: Sequence[Axis]) -> dict[str, Any]:
    """Returns the fields of the struct OffsetCalculator for these axes."""
    axes = axes or [Axis(1, ())]
    return {
        "rank": len(axes),
        "sizes": [axis.size for axis in axes],
        "strides": [axis.strides for axis in axes],
    }
