from collections.abc import Callable
from typing import Any

import torch

from ..gpu_timing import rotating
from ..workloads import Workload


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    def make_call() -> Callable[[], Any]:
        source, target = (torch.ones(workload.traffic() // 8, device="cuda") for _ in range(2))
        return lambda: target.copy_(source)

    return rotating(workload, make_call)
