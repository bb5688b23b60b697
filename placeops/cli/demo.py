"""Run group_norm forward and backward at real size on every usable place."""

import argparse
import statistics
import time
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

import placeops
from placeops.testing import Sample
from placeops.testing.compare import Expectation

from .info import survey
from .tables import table

_SHAPE, _GROUPS = (2, 320, 64, 64), 32
_TIMED_CALLS = 9


def _calls() -> list[Expectation]:
    rng = np.random.default_rng(0)
    x, y_grad = rng.standard_normal((2, *_SHAPE), np.float32)
    scale, bias = rng.standard_normal((2, _SHAPE[1]), np.float32)
    forward = Expectation(Sample.of("placeops::group_norm", x, scale, bias, groups=_GROUPS))
    saved = (forward.exact[name].astype(np.float32) for name in ("mean", "variance"))
    backward = Sample.of(
        "placeops::group_norm_grad", x, scale, bias, *saved, y_grad, groups=_GROUPS
    )
    return [forward, Expectation(backward)]


def _time(sample: Sample, place: str) -> tuple[Any, float]:
    """The result, and the median seconds of a call on inputs that are already on the place."""
    inputs = [placeops.to_place(array, place) for array in sample.inputs.values()]
    seconds = []
    for _ in range(1 + _TIMED_CALLS):
        start = time.perf_counter()
        result = placeops.run_op(sample.op, *inputs, **sample.attrs)
        placeops.synchronize(place)
        seconds.append(time.perf_counter() - start)
    return result, statistics.median(seconds[1:])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace, console: Console) -> int:
    console.print(f"group_norm on float32 {_SHAPE} with {_GROUPS} groups, against float64\n")
    results = table("place", "op", "time", "worst error", "its limit", "")
    notes, all_right = [], True
    with console.status("Running; the first run compiles the kernels"):
        calls = _calls()
        for device in survey():
            if not device.usable:
                notes.append(f"{device.name} is not usable: {device.detail}")
                continue
            for call in calls:
                op = call.sample.op
                try:
                    result, seconds = _time(call.sample, device.name)
                except placeops.NotFoundError:
                    notes.append(f"{device.name} has no float32 kernel for {op.name}.")
                    continue
                worst = max(call.deviations(op.unpack(result)), key=lambda each: each.ratio)
                all_right &= worst.ratio <= 1
                verdict = Text("ok", "green") if worst.ratio <= 1 else Text("WRONG", "red")
                figures = f"{seconds * 1e3:.2f} ms", f"{worst.error:.1e}", f"{worst.limit:.1e}"
                results.add_row(device.name, op.name, *figures, verdict)
    console.print(results, *(f"\n{note}" for note in notes))
    return 0 if all_right else 1
