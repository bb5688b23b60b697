"""exp, erf and tanh as an edge NPU has them: by linear interpolation in a small table.

Between entries h apart, the error is at most h² |f''| / 8. Relative to the result, that is 6e-5
for 2^x at h = 1/32. For erf and tanh at h = 1/64, it is largest near 0: h² / 3 = 8e-5.

`opencl/tables.cl` takes the same steps on the same tables, and gives the same bits.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

TABLE_RTOL = 1e-4
EXP_STEPS, ODD_STEPS = 32, 64
"""The entries for each unit of the argument: in the table of 2^x, and in those of erf and tanh."""
EXP_SCALE = np.float32(EXP_STEPS / math.log(2))
EXP_LIMIT = 128
"""Beyond plus or minus this, exp is infinite or 0 in float32."""


def _sampled(function: Callable[[float], float], end: int, steps: int) -> NDArray[np.float32]:
    """The values from 0 to `end`, and one more, so that the last has a neighbour too."""
    return np.array([function(k / steps) for k in range(end * steps + 2)], np.float32)


@functools.cache
def tables() -> dict[str, NDArray[np.float32]]:
    """erf's and tanh's end where the function rounds to 1."""
    return {
        "exp": _sampled(math.exp2, 1, EXP_STEPS),
        "erf": _sampled(math.erf, 4, ODD_STEPS),
        "tanh": _sampled(math.tanh, 10, ODD_STEPS),
    }


def look_up(op: str, x: NDArray[np.float32]) -> NDArray[np.float32]:
    table = tables()[op]

    def between(entry: NDArray[np.int32], fraction: NDArray[np.float32]) -> NDArray[np.float32]:
        return table[entry] + fraction * (table[entry + 1] - table[entry])

    # fmin and fmax drop a NaN, so that it indexes nothing.
    if op == "exp":  # e^x = 2^n 2^f, with a whole n and f in [0, 1)
        position = np.fmax(np.fmin(x, EXP_LIMIT), -EXP_LIMIT) * EXP_SCALE
        below = np.floor(position)
        exponent, entry = np.divmod(below.astype(np.int32), EXP_STEPS)
        result = np.ldexp(between(entry, position - below), exponent)
    else:
        position = np.fmin(np.abs(x) * ODD_STEPS, table.size - 2)
        below = np.floor(position)
        result = np.copysign(between(below.astype(np.int32), position - below), x)
    return np.where(np.isnan(x), x, result)
