from collections.abc import Callable
from typing import Any

import torch

from ..gpu_timing import rotating
from ..workloads import Workload
from .torch import FORMULAS, call_on


def on_device(workload: Workload, formula: Callable[..., Any]) -> Callable[[], Any]:
    def normal(shape: tuple[int, ...]) -> Any:
        return torch.randn(shape, device="cuda", dtype=getattr(torch, workload.dtype))

    return rotating(workload, lambda: call_on(workload, workload.arrays(normal), formula))


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    return on_device(workload, FORMULAS[workload.op])
