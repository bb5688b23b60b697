"""Threads and forks over captured functions and loaded models, from their first call on."""

import itertools
import multiprocessing
import pickle
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.testing import assert_equal  # now, since a fork would copy a lazy import's lock

from placeops import capture, load, to_numpy, value_and_grad

from . import model_files
from .crowd import THREADS, switching_often
from .networks import NETWORKS, WIDTH, loss_of

_MAPPED_WIDTH = 128
"""Weights this wide are kept in a mapped file."""
_ROWS = (1, 2, 3)
_PATIENCE = 300


class Workload:
    """A captured function, a captured gradient and a loaded model, each with three signatures."""

    def __init__(self, path, place):
        network = NETWORKS["recurrent"]
        self.weights, self.place = network.arguments(3)[0], place
        self.forward = capture(network.forward, place=place)
        self.step = capture(value_and_grad(loss_of(network.forward)), place=place)
        self.model = load(path)

    def run(self, seed):
        rng, rows = np.random.default_rng(seed), _ROWS[seed % len(_ROWS)]
        x, wide = (rng.standard_normal((rows, n), np.float32) for n in (WIDTH, _MAPPED_WIDTH))
        loss, gradients = self.step(self.weights, x)
        (y,) = self.model.run([wide], place=self.place).values()
        return [to_numpy(x) for x in (self.forward(self.weights, x), loss, gradients[0][0], y)]


def _write_model(folder):
    return model_files.write_paddle(Path(folder), model_files.weights_of(3, _MAPPED_WIDTH))


def _alone(path, place, seeds):
    """What a workload that nothing disturbs gives. The same call must give the same bits."""
    workload = Workload(path, place)
    return [workload.run(seed) for seed in seeds]


def run_threads(place, rounds):
    """In each round all threads race through the tracing and the first runs of a new workload."""
    start, calls = threading.Barrier(THREADS, timeout=_PATIENCE), 4 * len(_ROWS)

    def work(workload, thread):
        start.wait()
        return [workload.run(seed) for seed in range(thread * calls, (thread + 1) * calls)]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(THREADS) as pool:
        path = _write_model(folder)
        with switching_often():
            found = [
                list(pool.map(work, [Workload(path, place)] * THREADS, range(THREADS)))
                for _ in range(rounds)
            ]
        expected = _alone(path, place, range(THREADS * calls))
    for each in found:
        assert_equal(list(itertools.chain(*each)), expected)
    return rounds * THREADS * calls


def run_forks(place, forks):
    """Fork while other threads load, trace and replay. Returns how many children were right.

    A child goes on with the workload that those threads had reached, and with a pickled copy.
    """
    seeds, done, context = (
        range(3 * len(_ROWS)),
        threading.Event(),
        multiprocessing.get_context("fork"),
    )

    def keep_busy():
        while not done.is_set():
            current[0] = workload = Workload(path, place)
            assert_equal([workload.run(seed) for seed in seeds], expected)

    def child():
        for workload in (current[0], pickle.loads(pickle.dumps(current[0]))):
            assert_equal([workload.run(seed) for seed in seeds], expected)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool, switching_often():
        path = _write_model(folder)
        expected, current, right = _alone(path, place, seeds), [Workload(path, place)], 0
        busy = [pool.submit(keep_busy) for _ in range(2)]
        try:
            for _ in range(forks):
                (process := context.Process(target=child)).start()
                process.join(_PATIENCE)
                right += process.exitcode == 0
                process.kill()
        finally:
            done.set()
        for each in busy:
            each.result()
    return right
