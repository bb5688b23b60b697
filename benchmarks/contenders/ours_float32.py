from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..workloads import Workload
from . import ours
from .ours import as_arrays as as_arrays


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    return ours.prepare(replace(workload, dtype="float32"), threads)
