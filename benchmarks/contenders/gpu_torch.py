from collections.abc import Callable
from typing import Any

import torch

from ..gpu_timing import rotating
from ..workloads import Workload
from .torch import FORMULAS, call_on

_MOST_MATRICES = 2**14
"""In one call of torch's eigensolver, which runs out of memory or fails on a much larger batch."""


def _eigvalsh(x: Any, **attrs: Any) -> Any:
    return [FORMULAS["eigvalsh"](part, **attrs) for part in x.split(_MOST_MATRICES)]


def on_device(workload: Workload, formula: Callable[..., Any]) -> Callable[[], Any]:
    def normal(shape: tuple[int, ...]) -> Any:
        return torch.randn(shape, device="cuda", dtype=getattr(torch, workload.dtype))

    return rotating(workload, lambda: call_on(workload, workload.arrays(normal), formula))


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    return on_device(workload, (FORMULAS | {"eigvalsh": _eigvalsh})[workload.op])
