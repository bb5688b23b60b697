from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import simsimd

from ..workloads import Workload
from . import compared


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    """Its row-by-row distance has no threads, but releases the GIL."""
    if workload.op != "cos_sim" or workload.gradient:
        raise NotImplementedError(workload.op)
    x, y, _ = workload.arrays()
    pool = ThreadPoolExecutor(threads)
    first, *others = (
        slice(len(x) * k // threads, len(x) * (k + 1) // threads) for k in range(threads)
    )

    def fill(out: Any, rows: slice) -> None:
        simsimd.cosine(x[rows], y if len(y) == 1 else y[rows], out=out[rows])

    def call() -> Any:
        out = np.empty(len(x), x.dtype)
        helpers = [pool.submit(fill, out, rows) for rows in others]
        fill(out, first)
        for each in helpers:
            each.result()
        return np.subtract(1, out, out=out)

    return call


as_arrays = compared
