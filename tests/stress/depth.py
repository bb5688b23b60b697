"""What each stage of a Program's life costs, for a network of some depth."""

import functools
import gc
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from placeops import capture, load, value_and_grad

from . import model_files
from .networks import NETWORKS, WIDTH, loss_of

SUBJECTS = (*NETWORKS, *model_files.WRITERS)


def lines_run(stage):
    """Count lines of Python. Unlike calls, these count each turn of a loop or comprehension."""
    count, before = 0, sys.gettrace()

    def counter(frame, event, argument):
        nonlocal count
        count += 1
        return counter

    sys.settrace(counter)
    try:
        stage()
    finally:
        sys.settrace(before)
    return count


def peak_bytes(stage):
    tracemalloc.start()
    try:
        stage()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def cpu_seconds(stage):
    start = time.thread_time()
    stage()
    return time.thread_time() - start


FACTOR = 10
MAX_GROWTH = {lines_run: 12, peak_bytes: 20}
"""For FACTOR times the depth. A hash table may have just doubled, so bytes get twice the factor."""


def _calls(call, prefix=""):
    """The first runs the passes and binds plans. The second fuses chains and plans the arena."""
    return {f"{prefix}{name}": call for name in ("first call", "second call", "replay")}


def _network_stages(network, ops, place):
    weights, x = network.arguments(ops // network.ops_per_block)
    forward = capture(lambda x: network.forward(weights, x), place=place)
    step = capture(value_and_grad(loss_of(network.forward)), place=place)
    return {
        "trace": lambda: forward.program(x),
        "print": lambda: str(forward.program(x)),
        "passes": lambda: forward.program_on(place, x),
        **_calls(lambda: forward(x)),
        "gradient": lambda: step.program(weights, x),
        **_calls(lambda: step(weights, x), "gradient's "),
    }


def _file_stages(write, ops, place, folder):
    weights = model_files.weights_of(ops // model_files.NODES_PER_BLOCK, WIDTH)
    model, x = functools.cache(functools.partial(load, write(folder, weights))), weights[0][:2]
    return {
        "read": model,
        "trace": lambda: model().program([x]),
        **_calls(lambda: model().run([np.array(x)], place=place)),
    }


def costs(subject, ops, measure, place="cpu"):
    """`measure(stage)` for each stage, on about so many ops. The collector's work is left out."""
    with tempfile.TemporaryDirectory() as folder:
        if subject in NETWORKS:
            stages = _network_stages(NETWORKS[subject], ops, place)
        else:
            stages = _file_stages(model_files.WRITERS[subject], ops, place, Path(folder))
        gc.disable()
        try:
            return {name: measure(stage) for name, stage in stages.items()}
        finally:
            gc.enable()


def growth(subject, ops, measure, place="cpu"):
    """How many times as much each stage costs at FACTOR times the depth."""
    for n in (ops, FACTOR * ops):  # a kernel is loaded once, and each depth has a few of its own
        costs(subject, n, cpu_seconds, place)
    shallow, deep = (costs(subject, n, measure, place) for n in (ops, FACTOR * ops))
    return {stage: deep[stage] / shallow[stage] for stage in shallow}
