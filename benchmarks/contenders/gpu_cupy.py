from collections.abc import Callable
from typing import Any

import cupy as cp

from placeops.registry import as_dtype

from ..gpu_timing import rotating
from ..workloads import Workload
from . import numpy as formulas


def on_device(workload: Workload, call_on: Callable[..., Callable[[], Any]]) -> Callable[[], Any]:
    def make_call() -> Callable[[], Any]:
        dtype = as_dtype(workload.dtype)
        *inputs, cotangent = workload.arrays(
            lambda shape: rng.standard_normal(shape, cp.float32).astype(dtype)
        )
        return call_on(workload, inputs, cotangent)

    rng = cp.random.default_rng(0)
    return rotating(workload, make_call)


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    return on_device(workload, formulas.call_on)  # NumPy's functions pass CuPy arrays to CuPy
