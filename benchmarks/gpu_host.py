"""Times the host's share of a GPU call, on the real CuPy over a stubbed driver. Needs no GPU.

    python -m benchmarks.gpu_host

"CuPy alone" is what any launcher must ask of CuPy: each input's layout, the outputs, the addresses,
the stream and the launch. The rest of a call is our Python. A real driver's time comes on top.
"""

import contextlib
import sys
import timeit

import numpy as np

import placeops
from tests.cuda import stub_driver

from .tables import duration, print_header, print_row

SHAPE, GROUPS = (2, 64, 8, 8), 32
TARGET = 4e-6
ROUNDS, CALLS = 600, 200

OURS = "run_op('group_norm', x, scale, bias, groups=GROUPS)"
CUPY_ALONE = """
x.shape; x.dtype; x.data.device_id; x._c_contiguous
scale.shape; scale.dtype; scale.data.device_id; scale._c_contiguous
bias.shape; bias.dtype; bias.data.device_id; bias._c_contiguous
y, mean, variance = ndarray(SHAPE, dtype), ndarray(moments, dtype), ndarray(moments, dtype)
x.data.ptr; scale.data.ptr; bias.data.ptr; y.data.ptr; mean.data.ptr; variance.data.ptr
launch(1, 64, 1, 1, 128, 1, 1, 0, get_current_stream().ptr, 0, 0)
del y, mean, variance
"""


def best_times(statements: list[str], names: dict[str, object]) -> list[float]:
    """Short rounds in turn, so that each statement meets the machine's quiet moments."""
    timers = [timeit.Timer(each, globals=names) for each in statements]
    rounds = [[timer.timeit(CALLS) / CALLS for timer in timers] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    if problem := stub_driver.problem():
        sys.exit(f"The stubbed driver cannot run here: {problem}.")
    gpus = stub_driver.install()
    import cupy

    shapes = {"x": SHAPE, "scale": SHAPE[1], "bias": SHAPE[1]}
    inputs = {name: placeops.to_place(np.ones(each, "f"), "gpu") for name, each in shapes.items()}
    result = placeops.run_op("group_norm", **inputs, groups=GROUPS)
    print(f"group_norm of {SHAPE}: {len(result)} outputs, {gpus.calls['cuLaunchKernel']} launch")
    stub_driver.launch_nothing()
    names = inputs | {
        "SHAPE": SHAPE,
        "GROUPS": GROUPS,
        "moments": result.mean.shape,
        "dtype": result.y.dtype,
        "run_op": placeops.run_op,
        "ndarray": cupy.ndarray,
        "launch": cupy.cuda.driver.launchKernel,
        "get_current_stream": cupy.cuda.get_current_stream,
    }
    print_header("stream", "run_op", "CuPy alone", "our Python", f"at most {duration(TARGET)}")
    for label, stream in [("default", contextlib.nullcontext()), ("side", cupy.cuda.Stream())]:
        with stream:
            ours, alone = best_times([OURS, CUPY_ALONE], names)
        verdict = "yes" if ours - alone <= TARGET else "NO"
        print_row(label, *map(duration, (ours, alone, ours - alone)), verdict)


if __name__ == "__main__":
    main()
