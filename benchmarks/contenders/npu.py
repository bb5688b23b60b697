from collections.abc import Callable
from typing import Any

import placeops

from ..workloads import Workload
from .ours import as_arrays as as_arrays
from .ours import call_on


def prepare(workload: Workload, threads: int) -> Callable[[], Any]:
    *inputs, cotangent = (placeops.to_place(array, "npu") for array in workload.arrays())
    call, stream = call_on(workload, inputs, cotangent), placeops.npu.current_stream()
    return lambda: (call(), stream.synchronize())[0]
