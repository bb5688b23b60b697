from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config

from ..networks import Network
from ..workloads import Workload
from . import gpu_torch, torch_networks
from .torch import FORMULAS, compiled


def prepare(workload: Workload | Network, threads: int) -> Callable[[], Any]:
    # A choice that was tuned while other processes shared the GPU would handicap it.
    torch._inductor.config.autotune_local_cache = False
    if isinstance(workload, Network):  # a model's launches are worth torch's CUDA graphs
        mode = "reduce-overhead" if workload.precision else None
        return torch_networks.call_on(workload, "cuda", lambda x: compiled(x, mode))
    return gpu_torch.on_device(workload, compiled(FORMULAS[workload.op]))
