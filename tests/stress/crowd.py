"""Eight threads that call every op while they register ops, kernels and back ends."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import placeops
from placeops import register_kernel, run_op
from placeops.registry import Input, Output, register_op
from placeops.testing import assert_matches
from tests.support import BoxBackend

from .workload import samples

THREADS = 8
_ON_CPU = {"device": "cpu", "dtypes": ["float32"]}


@contextlib.contextmanager
def switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def _define(name):
    schema = {"inputs": [Input("x")], "outputs": [Output("out")], "infer_shape": lambda x: x}
    register_op(name, dtypes=["float32"], **schema)


def _register_and_call(name, round_):
    x = np.zeros(2, np.float32)
    register_kernel(name, **_ON_CPU, replace=True)(lambda ctx, x: x + round_)
    assert run_op(name, x)[0] == round_, "a replaced kernel ran"
    _define(f"{name}_{round_}")
    placeops.register_backend(
        type("Box", (BoxBackend,), {"name": f"{name}_{round_}", "aliases": ()})()
    )
    assert placeops.list_kernels(name)


def _wins(name, variant):
    try:
        register_kernel(name, **_ON_CPU, name=variant)(lambda ctx, x: x + 0)
    except placeops.InvalidArgumentError:
        return False
    return True


def run_crowd(place, rounds):
    """Leaves its registrations behind. In a new process, the threads also race to load kernels."""
    prefix, start = f"crowd_{len(placeops.list_ops())}", threading.Barrier(THREADS, timeout=600)
    inputs = [samples(seed) for seed in range(THREADS)]
    _define(prefix)

    def work(thread):
        start.wait()
        name, calls, wins = f"{prefix}_{thread}", inputs[thread], 0
        _define(name)
        calls = calls[thread:] + calls[:thread]
        first = [sample.run(place=place) for sample in calls]
        for round_ in range(rounds):
            wins += _wins(prefix, f"round_{round_}")
            for position, (sample, expected) in enumerate(zip(calls, first, strict=True)):
                if position == thread:
                    _register_and_call(name, round_)
                np.testing.assert_equal(sample.run(place=place), expected, sample.op.name)
        for sample, outputs in zip(calls, first, strict=True):
            assert_matches(sample, outputs)
        return wins

    with switching_often(), ThreadPoolExecutor(THREADS) as pool:
        wins = sum(pool.map(work, range(THREADS)))
    assert wins == rounds, "each contested name must go to exactly one thread"
    assert len(placeops.list_kernels(prefix, "cpu")) == rounds, "a registration was lost"
    return THREADS * (rounds + 1) * len(inputs[0])
