"""The GPU that the benchmark runs on. CuPy and torch both queue on its default stream."""

import gc
import importlib
import time
from typing import Any

import cupy as cp
import torch

from .gpu_timing import Timing, measure
from .networks import Network
from .workloads import Workload

_MODULES = {"eager": "torch"}
_CYCLES_PER_SECOND = 2e9
_GARBAGE_BYTES = 2**32
_CALLS_FOR_A_GRAPH = 10


class Gpu:
    host_clock = staticmethod(time.perf_counter)

    def __str__(self) -> str:
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CuPy {cp.__version__}"

    def stall(self, seconds: float) -> None:
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))

    def record(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _prepare(self, contender: str, workload: Workload | Network) -> Any:
        pool = cp.get_default_memory_pool()
        # A pullback or a compiled graph may hold earlier inputs in a cycle. Collecting is slow.
        if pool.used_bytes() + torch.cuda.memory_allocated() > _GARBAGE_BYTES:
            gc.collect()
        pool.free_all_blocks()
        torch.cuda.empty_cache()
        name = f"{__package__}.contenders.gpu_{_MODULES.get(contender, contender)}"
        call = importlib.import_module(name).prepare(workload, 1)
        for _ in range(_CALLS_FOR_A_GRAPH if isinstance(workload, Network) else 0):
            call()
        return call

    def run_once(self, contender: str, workload: Workload | Network) -> None:
        self._prepare(contender, workload)()

    def time(self, contender: str, workload: Workload | Network) -> Timing:
        return measure(self._prepare(contender, workload), self)
