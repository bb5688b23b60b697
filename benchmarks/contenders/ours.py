from collections.abc import Callable
from typing import Any

import placeops
from placeops import run_op

from ..workloads import Workload
from . import compared


def call_on(
    workload: Workload, inputs: list[Any], cotangent: Any, **options: Any
) -> Callable[[], Any]:
    op, inputs, arguments = workload.op, workload.arguments(inputs), workload.attrs | options
    if not workload.gradient:
        return lambda: run_op(op, *inputs, **arguments)
    _, pullback = placeops.vjp(op, *inputs, **arguments)
    return lambda: pullback(cotangent)


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    placeops.set_num_threads(threads)
    *inputs, cotangent = workload.arrays()
    return call_on(workload, inputs, cotangent)


def as_arrays(workload: Workload, result: Any) -> list[Any]:
    return list(map(placeops.to_numpy, compared(workload, result)))
