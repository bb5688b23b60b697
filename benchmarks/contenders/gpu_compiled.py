from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config

from ..workloads import Workload
from . import gpu_torch
from .torch import FORMULAS, compiled


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    # A choice that was tuned while other processes shared the GPU would handicap it.
    torch._inductor.config.autotune_local_cache = False
    return gpu_torch.on_device(workload, compiled(FORMULAS[workload.op]))
