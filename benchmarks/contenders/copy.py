"""The floor: a threaded copy that moves as many bytes as the op, into memory already mapped."""

from collections.abc import Callable
from typing import Any

import torch

from ..workloads import Workload


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    torch.set_num_threads(threads)
    source, target = (torch.ones(workload.traffic() // 8) for _ in range(2))
    return lambda: target.copy_(source)


def as_arrays(workload: Workload, result: Any) -> list[Any]:
    return []
