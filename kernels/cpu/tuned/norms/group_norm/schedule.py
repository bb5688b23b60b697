"""Spreads units of work, each summed and then written, over the threads.

With `parts` = 1, a task sums and then writes whole units while they are in cache. Otherwise each
task has one part of one unit, and runs twice: to sum it and, once all have, to write it.
"""

import sys
from collections.abc import Callable
from typing import Any

from placeops.kernels.common import ceil_div
from placeops.registry import DType

from ....threads import task_count
from ...runtime.jit import Sums, inlined
from ...runtime.thread_pool import Tasks
from ...vector.loops import split_range


def schedule(units: int, work_bytes: int, most: int = sys.maxsize) -> tuple[int, int]:
    """The number of tasks, and of parts in each unit. Units are cut only if they are too few."""
    wanted = min(task_count(work_bytes), most)
    if units >= wanted:
        return wanted, 1
    parts = ceil_div(wanted, units)
    return units * parts, parts


def bind_passes(
    kernel: Tasks, dtype: DType, tasks: int, parts: int, *settings: Any
) -> Callable[..., None]:
    if parts == 1:
        return kernel.bind(dtype, tasks, parts, True, True, *settings)
    sum_parts = kernel.bind(dtype, tasks, parts, True, False, *settings)
    write_parts = kernel.bind(dtype, tasks, parts, False, True, *settings)

    def launch(*arrays: Any) -> None:
        sum_parts(*arrays)
        write_parts(*arrays)

    return launch


@inlined
def task_range(task: int, tasks: int, units: int, parts: int) -> tuple[int, int, int]:
    """A task's range of units, and its part of each."""
    if parts == 1:
        first, last = split_range(units, task, tasks)
        return first, last, 0
    return task // parts, task // parts + 1, task % parts


@inlined
def sum_partials(partials: Sums, unit: int, parts: int, width: int, index: int) -> float:
    """Add up one of the `width` sums that each part of a unit left."""
    result = 0.0
    for task in range(unit * parts, (unit + 1) * parts):
        result += partials[task * width + index]
    return result
