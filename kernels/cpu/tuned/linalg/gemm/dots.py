"""One row times a transposed matrix. Each output is a dot product, so nothing is packed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...runtime.jit import In, Out
from ...runtime.memory import FLOAT32
from ...runtime.thread_pool import Tasks
from ...vector.loops import BLOCK, PREFETCH_DISTANCE, over_vectors, split_range
from ...vector.simd import advance, horizontal_sum, load, prefetch, write, zeros
from .epilogue import ACTIVATION_CODES, activate, clamp_bounds, store_with_epilogue
from .partition import tasks_for

LEAST_DEPTH = 128
"""Below it, adding up the lanes of each output costs more than packing saves."""


@over_vectors
def _add_products(at: int, count: int, sums: Any, x: In, y: In) -> Any:
    prefetch(y, at + PREFETCH_DISTANCE)
    return sums + load(x, at, count) * load(y, at, count)


@over_vectors
def _finish(at: int, count: int, _: None, epilogue: Any) -> None:
    store_with_epilogue(0, at, count, load(epilogue[4], at, count), epilogue)


@Tasks.for_dtypes("float32")
def _dots(
    task: int, tasks: int, activation: int, x: In, y: In, bias: In, residual: In, out: Out
) -> None:
    first, last = split_range(out.size, task, tasks)
    for column in range(first, last):
        row, total = advance(y, column * x.size), 0.0
        for start in range(0, x.size, BLOCK):
            stop = min(start + BLOCK, x.size)
            total += horizontal_sum(_add_products(start, stop, zeros(x), x, row))
        write(out, column, total)
    low, high = clamp_bounds(activation)
    _finish(first, last, None, (bias, residual, low, high, out))
    activate(activation, advance(out, first), 1, last - first, last - first)


def stage_dots(depth: int, columns: int, activation: str) -> Callable[..., None]:
    """A function of (x, y, bias, residual, out)."""
    tasks = min(tasks_for(2 * depth * columns, depth * columns), columns)
    return _dots.bind(FLOAT32, tasks, ACTIVATION_CODES[activation])
