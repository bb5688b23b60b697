from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config

from ..workloads import Workload
from . import gpu_torch
from .torch import FORMULAS

seconds_per_call = gpu_torch.seconds_per_call


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    torch._functorch.config.donated_buffer = False  # the backward pass is run many times
    torch.compiler.reset()  # or, after a few shapes, it would give up and run eagerly
    return gpu_torch.on_device(workload, torch.compile(FORMULAS[workload.op], dynamic=False))
