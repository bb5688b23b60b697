"""Times generated kernels: captured formulas, and composites beside the hand-written kernels.

python -m benchmarks.fusion [--place PLACE]
"""

import argparse
import functools
import importlib
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import placeops
from placeops import run_op
from placeops.registry import as_dtype

from .tables import duration, print_header, print_row

SHAPES = {
    "cpu": [((64, 768), "float32"), ((4096, 768), "float32"), ((512, 4096), "float32")],
    "gpu": [((1024, 768), "float32"), ((65536, 768), "float32"), ((16384, 4096), "bfloat16")],
}
HAND_WRITTEN = {"layer_norm": "xww", "rms_norm": "xw", "cos_sim": "xy", "softmax": "x", "gelu": "x"}
HAND_WRITTEN |= {"silu": "x", "softmax_grad": "xy", "gelu_grad": "xy", "silu_grad": "xy"}
"""Each with its inputs: the arrays x and y, and a row w."""
_ROUNDS, _ROUND_SECONDS = 9, 0.02


def row_formula(x: Any, weight: Any, cast: Callable[[Any, Any], Any]) -> Any:
    """Two reductions and six elementwise ops, which no pass knows as a norm."""
    centred = (wide := cast(x, "float32")) - wide.mean(-1, keepdims=True)
    return cast(centred / (abs(centred).mean(-1, keepdims=True) + 1e-5), weight.dtype) * weight


def paired(
    calls: Mapping[str, Callable[[], Any]], wait: Callable[[], None]
) -> dict[str, list[float]]:
    """The seconds of one call, in each of some rounds that take the contenders in turn."""

    def seconds(call: Callable[[], Any], count: int) -> float:
        time.sleep(_ROUND_SECONDS)  # the last contender's threads may still be spinning
        call()
        wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    for call in calls.values():
        seconds(call, 5)
    counts = {name: 1 + int(_ROUND_SECONDS / seconds(x, 3)) for name, x in calls.items()}
    rounds = [{name: seconds(x, counts[name]) for name, x in calls.items()} for _ in range(_ROUNDS)]
    return {name: [each[name] for each in rounds] for name in calls}


def ratio(times: Mapping[str, list[float]], top: str, bottom: str) -> str:
    ratios = sorted(a / b for a, b in zip(times[top], times[bottom], strict=True))
    return f"{statistics.median(ratios):.2f} ({ratios[1]:.2f} to {ratios[-2]:.2f})"


def _formulas(torch: Any, place: str, x: Any, w: Any) -> dict[str, list[Callable[[], Any]]]:
    """Ours and torch.compile's."""
    device = "cuda" if place == "gpu" else "cpu"
    tx, tw = (
        torch.randn(each.shape, device=device).to(getattr(torch, x.dtype.name)) for each in (x, w)
    )
    torch.compiler.reset()

    def compiled(function: Any, *arguments: Any) -> Callable[[], Any]:
        return functools.partial(torch.compile(function, dynamic=False), *arguments)

    def torch_cast(x: Any, dtype: Any) -> Any:
        return x.to(torch.float32 if isinstance(dtype, str) else dtype)

    ours = placeops.capture(lambda x, w: row_formula(x, w, placeops.Tensor.astype))
    images = run_op("reshape", x, shape=(16, 64, -1, 4))
    stats = placeops.to_place(np.ones(64, np.float32), place)
    t_images, t_stats = tx.reshape(images.shape), torch.ones(64, device=device)
    options = {"variant": "composite"}
    return {
        "row formula": [lambda: ours(x, w), compiled(row_formula, tx, tw, torch_cast)],
        "log_softmax": [
            lambda: run_op("log_softmax", x, **options),
            compiled(torch.log_softmax, tx, -1),
        ],
        "batch_norm": [
            lambda: run_op("batch_norm", images, *[stats] * 4, is_test=True, **options),
            compiled(torch.nn.functional.batch_norm, t_images, *[t_stats] * 4),
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fusion", description=__doc__)
    parser.add_argument("--place", choices=SHAPES, default="cpu")
    place, torch = parser.parse_args().place, importlib.import_module("torch")
    wait, rng, arrays = functools.partial(placeops.synchronize, place), np.random.default_rng(0), {}
    for shape, dtype in SHAPES[place]:
        hosts = [rng.standard_normal(each, np.float32) for each in (shape, shape, shape[1:])]
        given = (placeops.to_place(x.astype(as_dtype(dtype)), place) for x in hosts)
        arrays[f"{shape[0]}x{shape[1]} {dtype}"] = dict(zip("xyw", given, strict=True))

    print_header(
        "generated", "shape", "time", "over a copy", "over layer_norm", "torch.compile over it"
    )
    for label, own in arrays.items():
        x, w = own["x"], own["w"]
        others = {"copy": functools.partial(run_op, "cast", x, dtype=x.dtype.name)}
        others["layer_norm"] = functools.partial(run_op, "layer_norm", x, w, w)
        for name, (ours, theirs) in _formulas(torch, place, x, w).items():
            times = paired({"ours": ours, "theirs": theirs, **others}, wait)
            ratios = (
                ratio(times, "ours", "copy"),
                ratio(times, "ours", "layer_norm"),
                ratio(times, "theirs", "ours"),
            )
            print_row(name, label, duration(statistics.median(times["ours"])), *ratios)

    print_header("composite over hand-written", *arrays)
    for op, inputs in HAND_WRITTEN.items():
        cells = []
        for own in arrays.values():
            call = functools.partial(run_op, op, *map(own.get, inputs))
            times = paired(
                {"own": call, "composite": functools.partial(call, variant="composite")}, wait
            )
            cells.append(ratio(times, "composite", "own"))
        print_row(op, *cells)


if __name__ == "__main__":
    main()
