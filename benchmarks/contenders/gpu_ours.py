from collections.abc import Callable
from typing import Any

from ..networks import Network
from ..workloads import Workload
from . import gpu_cupy, ours


def prepare(workload: Workload | Network, threads: int) -> Callable[[], Any]:
    if isinstance(workload, Network):
        return workload.call_on("gpu")
    return gpu_cupy.on_device(workload, ours.call_on)
