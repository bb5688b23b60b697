from collections.abc import Callable
from typing import Any

from ..workloads import Workload
from . import gpu_cupy, ours


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    return gpu_cupy.on_device(workload, ours.call_on)
