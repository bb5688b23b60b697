"""The compiled half of `threads.run_tasks`: threads claim numbered tasks, in order.

    task = first_task(progress)
    while task < tasks:
        ...
        task = next_task(progress, task)

A task may wait for all tasks before some number. Those are already claimed, so it cannot
deadlock, and one launch can hold several phases. Nothing may raise between a claim and the next.
"""

import os
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .jit import Progress, inlined

_CLAIMED, _FINISHED = 0, 1
_yield_core = types.ExternalFunction(
    "SwitchToThread" if os.name == "nt" else "sched_yield", types.int32()
)


@intrinsic
def _fetch_add(_: Any, counters: Any, at: Any, amount: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        data = context.make_array(counters)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [arguments[1]]), arguments[2], "acq_rel")

    return types.int64(counters, types.int64, types.int64), emit


@inlined
def first_task(progress: Progress) -> Any:
    return _fetch_add(progress, _CLAIMED, 1) if progress.size else 0


@inlined
def next_task(progress: Progress, finished: int) -> Any:
    if progress.size == 0:  # alone
        return finished + 1
    _fetch_add(progress, _FINISHED, 1)
    return _fetch_add(progress, _CLAIMED, 1)


@inlined
def await_tasks(progress: Progress, count: int) -> None:
    """Wait for tasks 0 to count - 1. Every later task must wait for them too."""
    while progress.size and _fetch_add(progress, _FINISHED, 0) < count:
        _yield_core()


@inlined
def share(items: int, part: int, parts: int) -> tuple[int, int]:
    """The range of items that falls to one of several equal parts."""
    if parts == 1:
        return 0, items
    return items * part // parts, items * (part + 1) // parts
