import os
from collections.abc import Callable
from typing import Any

from ..cache import CACHE
from ..workloads import Workload

os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(CACHE / "inductor"))
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # other processes would not stop with this one

import torch

from .torch import FORMULAS, as_tensor, call_on, compiled
from .torch import as_arrays as as_arrays


def cos_sim(x: Any, y: Any) -> Any:
    """Three sums that fuse into one pass. torch's own function would normalize x and y first."""
    xy, xx, yy = ((a * b).sum(1, keepdim=True) for a, b in ((x, y), (x, x), (y, y)))
    return xy * torch.rsqrt(xx * yy)


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    torch.set_num_threads(threads)
    tensors = list(map(as_tensor, workload.arrays()))
    formula = cos_sim if workload.op == "cos_sim" else FORMULAS[workload.op]
    return call_on(workload, tensors, compiled(formula))
