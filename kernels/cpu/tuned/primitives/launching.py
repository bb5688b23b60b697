"""Runs a nest on the thread pool."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from placeops.kernels.loops.ir import Nest
from placeops.kernels.loops.plan import Plan
from placeops.registry import Array

from ..runtime.llvm_jit import MACHINE, address_of, call_kernel
from ..runtime.pointers import Addresses, Table
from ..runtime.thread_pool import Tasks
from .task_counts import stream_tasks

_BYTES = np.dtype(np.uint8)


@Tasks.for_dtypes("uint8")
def _run_group(task: int, tasks: int, kernel: int, table: Table, arrays: Addresses) -> None:
    call_kernel(kernel, arrays, table, task)


def writer(nest: Nest, arrays: int) -> Callable[..., None]:
    """`write(*inputs, *outputs)`."""
    plan = Plan(MACHINE, stream_tasks, arrays).add(nest)
    launches = [
        (_run_group.bind(_BYTES, groups, address_of(form), np.array(table, np.int64)), buffers)
        for form, groups, table, buffers in plan.launches
    ]

    def write(*given: Array) -> None:
        given += tuple([np.empty(size, _BYTES) for size in plan.scratch])
        for launch, buffers in launches:
            launch(tuple([given[k] for k in buffers]))

    return write
