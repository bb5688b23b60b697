"""Process pools that start after this process has run kernels. Workers import it by name."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import placeops
from placeops import run_op

from . import places, workload


def _threaded_call():
    x = np.random.default_rng(0).standard_normal((2, 8, 150, 150), np.float32)
    placeops.set_num_threads(3)
    return run_op("group_norm", x, groups=2)


def _work(name, seed):
    return workload.check_all(places.enter(name), seed), _threaded_call()


def outcomes_in_a_pool(name, method):
    """What became of three tasks. The parent must still work afterwards."""
    expected, outcomes = _work(name, 0), set()
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        for task in [pool.submit(_work, name, seed) for seed in (1, 2, 3)]:
            try:
                np.testing.assert_equal(task.result(), expected)
                outcomes.add("right")
            except placeops.BackendUnavailableError as error:
                outcomes.add(str(error))
    np.testing.assert_equal(_work(name, 4), expected)
    return outcomes
