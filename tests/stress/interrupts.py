"""Ctrl-C at each point of a call in turn. A timer meets a given point too seldom for a test.

Python runs a signal's handler as a function starts or resumes, and as a function in C returns.
"""

import contextlib
import dis
import gc
import itertools
import sys
from pathlib import Path

import numpy as np

import placeops
from placeops.registry import ScopedValue, forget_plans
from placeops.registry.internal import lock
from placeops.registry.state import plan_cache
from placeops.testing import check_backend
from tests.support import ROOT, randn

from . import model_files, places
from .test_overtaking import WEIGHTS, captured, loaded

SOURCE = (
    *(f"{ROOT}/{folder}/" for folder in ("placeops", "registry", "opdefs", "kernels")),
    contextlib.__file__,
)


def interrupt_at_a_new_point(call, seen):
    """The KeyboardInterrupt from the first point that is not `seen`, or None if all are."""

    def on_event(frame, event, callee):
        del callee  # a real interrupt's traceback would not hold it
        code = frame.f_code
        if event not in ("call", "c_return") or not code.co_filename.startswith(SOURCE):
            return
        if event == "call" and dis.opname[code.co_code[frame.f_lasti]] != "RESUME":
            return  # a generator is being closed
        point = code, frame.f_lasti
        if code.co_filename == contextlib.__file__:
            point += frame.f_back.f_code, frame.f_back.f_lasti
        if point not in seen:
            seen.add(point)
            raise KeyboardInterrupt

    count = len(seen)
    try:
        sys.setprofile(on_event)  # which its exception unsets
        call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)
    assert len(seen) == count, "the interrupt was swallowed"
    return None


def check_every_point(prepare):
    """How many there are. `prepare()` gives the call, and a check of what works afterwards."""
    for each in prepare():  # imports and compiles have tests of their own
        each()
    scoped, seen = [x for x in gc.get_objects() if type(x) is ScopedValue], set()
    while True:
        call, check = prepare()
        # A notebook keeps the last exception, and so every frame that it came through.
        if not (interrupt := interrupt_at_a_new_point(call, seen)):
            break
        if lock._is_owned() or any(x.all() or x.by_block for x in scoped):
            raise AssertionError("a block was left open") from interrupt
        try:
            check()
        except Exception as error:
            raise error from interrupt
    return len(seen)


def interrupt_a_program(place_name, kind, folder, earlier):
    """Interrupt a call at a new size, after calls at the `earlier` ones."""
    place = places.enter(place_name)
    new = {"captured": captured, "loaded": loaded}[kind](Path(folder))

    def run(function, *sizes):
        for rows in sizes:
            x = randn(rows, 4)
            found = placeops.to_numpy(function(placeops.to_place(x, place)))
            np.testing.assert_allclose(found, model_files.expected(WEIGHTS, x), 1e-5, 1e-6)

    def prepare():
        forget_plans()
        run(function := new(), *earlier)
        return lambda: run(function, 4), lambda: run(function, 4, 5, 4)

    return check_every_point(prepare)


def interrupt_a_change_of_weights(place_name):
    place = places.enter(place_name)

    def prepare():
        def run(*sizes):
            for x in (randn(rows, 4) for rows in sizes):
                found = placeops.to_numpy(function(placeops.to_place(x, place)))
                np.testing.assert_allclose(found, np.float64(x) @ weight, 1e-5, 1e-5)

        weight, function = WEIGHTS[0], placeops.capture(lambda x: x @ weight)
        run(1, 2, 2, 3)
        weight = weight + 1
        return lambda: run(2), lambda: run(1, 3, 2, 2)

    return check_every_point(prepare)


def interrupt_a_check(place_name):
    place = places.enter(place_name)

    def check():
        report = check_backend(place, ["silu"], ["float32"], cases=["*/odd"], quick=True)
        assert report.ok
        assert report.results

    return check_every_point(lambda: (check, check))


def interrupt_a_full_plan_cache(capacity, changing):
    """Each call has a new `size` or a new `float`, and so pushes out a plan."""
    plan_cache.capacity, plan_cache.FAMILY_SIZE, numbers = capacity, 4, itertools.count(1)

    def call():
        number = next(numbers)
        size, value = (number, 1.0) if changing == "size" else (1, float(number))
        found = placeops.run_op("full_like", np.ones(size), value=value, variant="reference")
        np.testing.assert_array_equal(found, np.full(size, value))

    def prepare():
        for _ in range(12):
            call()
        assert len(plan_cache.plans) <= capacity
        return call, prepare

    return check_every_point(prepare)


def interrupt_a_dask_piece():
    import dask.array as da
    from threadpoolctl import ThreadpoolController

    from placeops.interop.dask import run_op

    (blas := ThreadpoolController().select(user_api="blas")).limit(limits=2)
    placeops.set_num_threads(2)
    lazy = run_op("abs", da.ones(2), variant="reference")

    def check():
        assert {placeops.get_num_threads(), *(x["num_threads"] for x in blas.info())} == {2}

    return check_every_point(lambda: (lambda: lazy.compute(scheduler="sync"), check))
