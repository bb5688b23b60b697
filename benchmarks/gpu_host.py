"""Times the host's share of a GPU call, on the real CuPy over a stubbed driver. Needs no GPU.

    python -m benchmarks.gpu_host

"CuPy alone" is what any launcher must ask of CuPy: each input's layout, the outputs, the addresses,
the stream and the launch. The rest of a call is our Python. A real driver's time comes on top.
The second table is for a function of 100 ops, called eagerly and captured.
"""

import contextlib
import sys
import timeit
from typing import Any

import numpy as np

import placeops
from tests.cuda import stub_driver

from .tables import duration, print_header, print_row

SHAPE, GROUPS = (2, 64, 8, 8), 32
TARGET = 4e-6
ROUNDS, CALLS = 600, 200
PROGRAM_OPS, PROGRAM_TARGET = 100, 20e-6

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


def best_times(statements: list[str], names: dict[str, object], calls: int = CALLS) -> list[float]:
    """Short rounds in turn, so that each statement meets the machine's quiet moments."""
    timers = [timeit.Timer(each, globals=names) for each in statements]
    rounds = [[timer.timeit(calls) / calls for timer in timers] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def blocks(x: Any, scale: Any, bias: Any) -> Any:
    for _ in range(PROGRAM_OPS // 4):
        y = placeops.run_op("group_norm", x, scale, bias, groups=GROUPS).y
        gate = placeops.run_op("silu", y)
        x = placeops.run_op("add", x, placeops.run_op("multiply", gate, y))
    return x


def main() -> None:
    if problem := stub_driver.problem():
        sys.exit(f"The stubbed driver cannot run here: {problem}.")
    gpus = stub_driver.install()
    import cupy

    shapes = {"x": SHAPE, "scale": SHAPE[1], "bias": SHAPE[1]}
    inputs = {name: placeops.to_place(np.ones(each, "f"), "gpu") for name, each in shapes.items()}
    result = placeops.run_op("group_norm", **inputs, groups=GROUPS)
    print(f"group_norm of {SHAPE}: {len(result)} outputs, {gpus.calls['cuLaunchKernel']} launch")
    captured = placeops.capture(blocks)
    for _ in range(4):  # by then the graph is made
        gpus.calls.clear()
        captured(**inputs)
    print(f"{len(captured.program(**inputs).instructions)} ops, captured: {dict(gpus.calls)}")
    stub_driver.launch_nothing()
    names = inputs | {
        "SHAPE": SHAPE,
        "GROUPS": GROUPS,
        "moments": result.mean.shape,
        "dtype": result.y.dtype,
        "run_op": placeops.run_op,
        "blocks": blocks,
        "captured": captured,
        "ndarray": cupy.ndarray,
        "launch": cupy.cuda.driver.launchKernel,
        "get_current_stream": cupy.cuda.get_current_stream,
    }
    print_header("stream", "run_op", "CuPy alone", "our Python", f"at most {duration(TARGET)}")
    streams = {"default": contextlib.nullcontext(), "side": cupy.cuda.Stream()}
    for label, stream in streams.items():
        with stream:
            ours, alone = best_times([OURS, CUPY_ALONE], names)
        verdict = "yes" if ours - alone <= TARGET else "NO"
        print_row(label, *map(duration, (ours, alone, ours - alone)), verdict)
    print_header("stream", "eager", "captured", f"at most {duration(PROGRAM_TARGET)}")
    for label, stream in streams.items():
        with stream:
            (eager,) = best_times(["blocks(x, scale, bias)"], names, calls=1)
            (replay,) = best_times(["captured(x, scale, bias)"], names, calls=50)
        print_row(
            label, *map(duration, (eager, replay)), "yes" if replay <= PROGRAM_TARGET else "NO"
        )


if __name__ == "__main__":
    main()
