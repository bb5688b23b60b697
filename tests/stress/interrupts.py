"""Ctrl-C at each point of a call in turn. A timer meets a given point too seldom for a test.

Python runs a signal's handler as a function starts or resumes, and as a function in C returns.
"""

import contextlib
import dis
import gc
import sys
from pathlib import Path

import numpy as np

import placeops
from placeops.registry import ScopedValue, forget_plans
from placeops.registry.internal import lock
from placeops.testing import check_backend
from tests.support import ROOT, randn

from . import model_files, places

WEIGHTS = model_files.weights_of(1, 4)
SOURCE = (
    *(f"{ROOT}/{folder}/" for folder in ("placeops", "registry", "opdefs", "kernels")),
    contextlib.__file__,
)


def interrupt_at_a_new_point(call, seen):
    """The KeyboardInterrupt from the first point that is not `seen`, or None if all are."""

    def on_event(frame, event, _):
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
        if lock._is_owned() or any(x.all() for x in scoped):
            raise AssertionError("a block was left open") from interrupt
        try:
            check()
        except Exception as error:
            raise error from interrupt
    gc.collect()
    assert not any(x.by_block for x in scoped)
    return len(seen)


def captured(folder):
    return lambda: placeops.capture(lambda x: x + (x @ WEIGHTS[0]).maximum(0))


def loaded(folder):
    def new():
        model = placeops.load(path)
        return lambda x: model.run([x])[model.outputs[0]]

    path = model_files.write_paddle(Path(folder), WEIGHTS)
    return new


def interrupt_a_program(place_name, new, earlier):
    """Interrupt a call of `new()` at a new size, after calls at the `earlier` ones."""
    place = places.enter(place_name)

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


def interrupt_a_check(place_name):
    place = places.enter(place_name)

    def check():
        report = check_backend(place, ["silu"], ["float32"], cases=["*/odd"], quick=True)
        assert report.ok
        assert report.results

    return check_every_point(lambda: (check, check))
