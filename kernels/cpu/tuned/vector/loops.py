"""Loops over vectors. A kernel writes the step once; whole vectors and the tail share it."""

from collections.abc import Callable
from typing import Any

from ..runtime.jit import Sums, WideOut, inlined
from .simd import LANES, Vector, load, store, widen, zeros

BLOCK = 64 * LANES
"""Elements summed in the working precision before the sum moves to float64."""
BLOCK_ROWS = BLOCK // LANES
"""The same for sums down columns: as many terms as each lane of a block adds."""
PREFETCH_DISTANCE = 24 * LANES
"""How far in front a stream is prefetched: the hardware pauses at each page and each new run."""


def over_vectors(step: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `step(at, count, state, *operands)` into `loop(start, stop, state, *operands)`.

    Each step handles `count` elements from `at`, and returns the state for the next, or None.
    In all steps but the last, `count` is the constant LANES, and the partial paths compile away.
    """
    body = inlined(step)

    def loop(start: int, stop: int, state: Any, *operands: Any) -> Any:
        tail = (stop - start) & (LANES - 1)
        at = start
        while at < stop - tail:
            state = body(at, LANES, state, *operands)
            at += LANES
        return body(at, tail, state, *operands) if tail else state

    loop.__qualname__ = f"{step.__module__}.{step.__qualname__}.loop"  # Numba's symbol for it
    return inlined(loop)


@over_vectors
def copy(at: int, count: int, _: None, source: Any, target: Any) -> None:
    """Also converts between 16-bit floats and float32."""
    store(target, at, count, load(source, at, count))


@inlined
def accumulate(sums: Sums, at: int, count: int, terms: Vector) -> None:
    store(sums, at, count, load(sums, at, count) + widen(terms))


@over_vectors
def flush(at: int, count: int, _: None, recent: WideOut, sums: Sums) -> None:
    """Move sums from the working precision to float64, as is due after BLOCK_ROWS terms."""
    accumulate(sums, at, count, load(recent, at, count))
    store(recent, at, count, zeros(recent))


@inlined
def add_to(recent: WideOut, at: int, count: int, terms: Vector) -> None:
    store(recent, at, count, load(recent, at, count) + terms)


@inlined
def split_range(items: int, part: int, parts: int) -> tuple[int, int]:
    """The range of items that falls to one of several equal parts."""
    if parts == 1:
        return 0, items
    return items * part // parts, items * (part + 1) // parts
