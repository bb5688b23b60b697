"""A tiny kernel that needs all of `internals`, to show that this Numba can build the others."""

from __future__ import annotations

import numpy as np

from ..vector.simd import advance, read, write
from .internals import cpu_features
from .jit import In, Out
from .thread_pool import Tasks


@Tasks.for_dtypes("float32")
def _copy_second(task: int, tasks: int, x: In, out: Out) -> None:
    write(out, 0, read(advance(x, 1), 0))


def probe() -> None:
    """Raises if it cannot. The disk cache is for one version of Numba, so each is tried once."""
    cpu_features()
    x, out = np.array([2, 3], np.float32), np.zeros(1, np.float32)
    _copy_second.bind(x.dtype, 1)(x, out)
    if out[0] != x[1]:
        raise ArithmeticError("a compiled kernel gave a wrong result")
