from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config

from ..workloads import Workload
from . import gpu_torch
from .torch import FORMULAS


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    torch._functorch.config.donated_buffer = False  # the backward pass is run many times
    # A choice that was tuned while other processes shared the GPU would handicap it.
    torch._inductor.config.autotune_local_cache = False
    torch.compiler.reset()  # or, after a few shapes, it would give up and run eagerly
    return gpu_torch.on_device(workload, torch.compile(FORMULAS[workload.op], dynamic=False))
