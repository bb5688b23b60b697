from collections.abc import Callable
from typing import Any

import placeops
from placeops.interop.torch import run_op

from ..workloads import Workload
from .torch import as_arrays as as_arrays
from .torch import as_tensor


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    placeops.set_num_threads(threads)
    op, attrs, (*inputs, _) = workload.op, workload.attrs, map(as_tensor, workload.arrays())
    return lambda: run_op(op, *inputs, **attrs)
