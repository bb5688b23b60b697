from collections.abc import Callable
from typing import Any

from ..workloads import Workload
from .ours import as_arrays as as_arrays
from .ours import call_on


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    *inputs, cotangent = workload.arrays()
    return call_on(workload, inputs, cotangent, variant="reference")
