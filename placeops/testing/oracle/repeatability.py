"""Refuses a reference that is random.

Limits come from running the reference again on inputs that are nearly the same. Its noise would be
taken for rounding error, and would excuse any kernel.
"""

from collections.abc import Mapping

import numpy as np

from placeops.registry import Array, DType, compute_dtype, is_inexact, require

from ..samples import widen

_NOISE = {32: 2.0**-18, 64: 2.0**-26}
"""The share of the largest result by which sums in another order may differ, as atomic adds do.
The key is the bits of the checked arithmetic, since a reference may cast to that."""


def require_repeatable(
    reference: str, first: Mapping[str, Array], second: Mapping[str, Array], dtype: DType | None
) -> None:
    """`first` and `second` are a reference's results for the same inputs, of dtype `dtype`."""
    bits = np.finfo(compute_dtype(dtype)).bits if dtype is not None and is_inexact(dtype) else 64
    noise = _NOISE[bits]
    for name, x in first.items():
        require(
            x is None or (name in second and _agree(widen(x), widen(second[name]), noise)),
            f"{reference} does not repeat: the same inputs gave another {name}.\n"
            "Nothing can be judged by it. Pass its random values in, or seed it in each call.",
        )


def _agree(a: Array, b: Array, noise: float) -> bool:
    if a.shape != b.shape or not is_inexact(a.dtype):
        return np.array_equal(a, b)
    with np.errstate(all="ignore"):
        peak = np.abs(a[np.isfinite(a)]).max(initial=0)
        return bool(((a == b) | (np.abs(a - b) <= noise * peak) | ((a != a) & (b != b))).all())
