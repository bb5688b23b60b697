"""Finds the declarations under which a failed call would pass."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from placeops.registry import Array, Trait, compute_dtype, is_inexact
from placeops.registry.internal import Tolerance

from ..compare import Expectation
from .limits import typical

_MOST = 1 / 30
"""No tolerance is offered above this share of a result: that would excuse a bug."""
_FLUSHED = 6.2e-5
"""Just above the smallest normal float16."""


def _rounded_up(value: float) -> float:
    """1, 2 or 5 times a power of ten, with room for other inputs."""
    power = math.floor(math.log10(value := 1.5 * value))
    return next(x for n in (1, 2, 5, 10) if (x := float(f"{n}e{power}")) >= value)


def _formats(expectation: Expectation, declared: Tolerance) -> Iterator[Tolerance]:
    dtype = expectation.sample.dtype
    if is_inexact(dtype) and compute_dtype(dtype) != dtype:
        yield replace(declared, rounds_intermediates=True)
        if dtype == np.float16:  # a unit that flushes subnormal results
            yield replace(declared, atol=(declared.atol or 0) + _FLUSHED)
    elif dtype == np.float32 and Trait.ELEMENTWISE not in expectation.sample.op.traits:
        yield from (replace(declared, precision=each) for each in ("tf32", "bfloat16"))


def _tolerance(
    expectation: Expectation, outputs: Mapping[str, Array], declared: Tolerance
) -> Tolerance | None:
    """The least rtol that will do, or else the least atol."""
    rtol = atol = size = 0.0
    for name, value in outputs.items():
        if value is not None and value.size:
            excess, sizes = expectation.excess(name, value, declared)
            if (beyond := excess > 0).any():
                with np.errstate(all="ignore"):
                    rtol = max(rtol, (excess[beyond] / sizes[beyond]).max())
                atol, size = max(atol, excess.max()), max(size, typical(sizes))
    # Near a zero of the result, only an absolute error makes sense.
    if 0 < rtol < _MOST and rtol * size < 64 * atol:
        return replace(declared, rtol=_rounded_up(rtol + (declared.rtol or 0)))
    if 0 < atol < _MOST * size:
        return replace(declared, atol=_rounded_up(atol + (declared.atol or 0)))
    return None


def advice(
    expectation: Expectation, outputs: Mapping[str, Array], declared: Tolerance, subject: str = "It"
) -> str:
    """A sentence that says which declaration would pass these outputs."""

    def passes(tolerance: Tolerance) -> bool:
        # A kernel that rounds to bfloat16 may just pass a small case as tf32, and no large one.
        most = 0.5 if tolerance.precision == "tf32" != declared.precision else 1
        found = expectation.deviations(outputs, tolerance, fully=most < 1)
        return all(each.ratio <= most for each in found)

    for name, (low, high) in expectation.sample.op.accuracy.bounds.items():
        if (x := outputs.get(name)) is not None and ((x < low) | (x > high)).any():
            return f"No declaration lets {name} leave [{low:g}, {high:g}]."
    narrow = next(filter(passes, _formats(expectation, declared)), None)
    found = [x for x in (narrow, _tolerance(expectation, outputs, declared)) if x and passes(x)]
    if not found:
        return f"{subject} is too far off for any declaration."
    return f"{subject} would pass with {', or with '.join(map(str, found))}."
