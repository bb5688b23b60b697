import os
from collections.abc import Callable
from typing import Any

from ..timing import CACHE
from ..workloads import Workload

os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(CACHE / "inductor"))
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # other processes would not stop with this one

import torch

from .torch import FORMULAS, as_tensor, call_on, compiled
from .torch import as_arrays as as_arrays


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    torch.set_num_threads(threads)
    tensors = list(map(as_tensor, workload.arrays()))
    return call_on(workload, tensors, compiled(FORMULAS[workload.op]))
