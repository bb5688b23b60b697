from collections.abc import Callable
from typing import Any

import torch

from ..gpu_timing import rotating
from ..networks import Network
from ..workloads import Workload
from . import torch_networks
from .torch import FORMULAS, call_on

torch.backends.cudnn.benchmark = True

_MOST_MATRICES = 2**14
"""In one call of torch's eigensolver, which runs out of memory or fails on a much larger batch."""


def _eigvalsh(x: Any, **attrs: Any) -> Any:
    return [FORMULAS["eigvalsh"](part, **attrs) for part in x.split(_MOST_MATRICES)]


def on_device(workload: Workload, formula: Callable[..., Any]) -> Callable[[], Any]:
    def normal(shape: tuple[int, ...]) -> Any:
        return torch.randn(shape, device="cuda", dtype=getattr(torch, workload.dtype))

    def make_call() -> Callable[[], Any]:
        tensors = workload.arrays(normal)
        if workload.op == "conv2d" and workload.is_nhwc:
            tensors[1] = tensors[1].contiguous(memory_format=torch.channels_last)
        return call_on(workload, tensors, formula)

    return rotating(workload, make_call)


def prepare(workload: Workload | Network, threads: int) -> Callable[[], Any]:
    if isinstance(workload, Network):
        return torch_networks.call_on(workload, "cuda")
    return on_device(workload, (FORMULAS | {"eigvalsh": _eigvalsh})[workload.op])
