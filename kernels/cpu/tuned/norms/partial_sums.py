"""The last step of a gradient that sums over rows: adding up what each task summed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from placeops.registry import Array, TensorMeta

from ..runtime.jit import Out, Sums
from ..runtime.thread_pool import Tasks
from ..vector.loops import accumulate, over_vectors
from ..vector.simd import advance, load, read, rounded, write


@over_vectors
def _add(at: int, count: int, _: None, sums: Sums, terms: Sums) -> None:
    accumulate(sums, at, count, load(terms, at, count))


@Tasks
def _reduce(
    task: int, tasks: int, stride: int, start: int, repeats: int, partials: Sums, out: Out
) -> None:
    sums = advance(partials, start)
    for at in range(stride, partials.size, stride):
        _add(0, out.size * repeats, None, sums, advance(sums, at))
    for column in range(out.size):
        result = 0.0
        for at in range(column * repeats, (column + 1) * repeats):
            result += read(sums, at)
        write(out, column, rounded(result, out))


def reducer(
    outputs: Sequence[TensorMeta | None], columns: int, repeats: int = 1
) -> Callable[[Array], list[Array]]:
    """Sums float64 [tasks, len(outputs), columns, repeats], which it overwrites, to the outputs."""
    width = columns * repeats
    launches: list[Any] = [
        meta and _reduce.bind(meta.dtype, 1, len(outputs) * width, k * width, repeats)
        for k, meta in enumerate(outputs)
    ]

    def reduce(partials: Array) -> list[Array]:
        results: list[Any] = [meta and np.empty(meta.shape, meta.dtype) for meta in outputs]
        for launch, out in zip(launches, results, strict=True):
            if launch:
                launch(partials, out)
        return results

    return reduce
