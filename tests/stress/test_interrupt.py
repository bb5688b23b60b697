"""Ctrl-C in the middle of a check, a trace or a replay."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import placeops
from placeops.kernels.cpu import constants
from placeops.program import storage
from tests.support import ROOT, run_python

STALLING = """
import os, sys, time, placeops
from tests.support import BoxBackend
placeops.register_backend(BoxBackend())
def stall():
    print("stalled", file=sys.stderr, flush=True)
    time.sleep(900)
placeops.register_kernel("mul", device="box", dtypes=["float32"])(lambda *_, **__: stall())
if os.environ["MOMENT"] == "starting" and sys.argv[0] == "-c":
    stall()
"""


@pytest.fixture
def stalled_check(tmp_path):
    """Starts a check in a process group of its own, as a shell does, and waits until it stalls."""
    (tmp_path / "stalling.py").write_text(STALLING)
    started = []

    def start(moment, *options):
        command = [sys.executable, "-m", "placeops", "check", "--import", "stalling.py"]
        check = subprocess.Popen(
            [*command, "--place", "box", "--quick", *options],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT), "MOMENT": moment},
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(check)
        assert check.stderr.readline() == "stalled\n"
        return check

    yield start
    for check in started:
        if not check.stderr.closed:
            os.killpg(check.pid, signal.SIGKILL)
            check.communicate()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("moment", "options"), [("starting", []), ("running", []), ("running", ["--in-process"])]
)
def test_ctrl_c_ends_the_command_and_its_child(stalled_check, moment, options):
    check = stalled_check(moment, *options)
    os.killpg(check.pid, signal.SIGINT)
    # This returns only once no process holds the pipe.
    assert check.communicate(timeout=120)[1] == "placeops: interrupted\n"
    assert check.returncode == 130


@pytest.mark.thorough
def test_the_child_does_not_outlive_a_killed_command(stalled_check):
    check = stalled_check("running")
    check.kill()
    assert check.communicate(timeout=120)[1] == ""


def test_no_interrupt_is_lost_and_the_place_works_afterwards(place_name):
    code = f"""
        import gc, random, signal, sys, placeops
        from placeops.testing import check_backend
        from tests.stress import places, workload
        place = places.enter({place_name!r})
        def check():
            return check_backend(place, ["group_norm"], ["float32"], cases=["*/nchw"], quick=True)
        assert check().ok
        lost = []
        sys.unraisablehook = lambda event: lost.append(repr(event.object))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for _ in range(100):
            count = len(lost)
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 0.01))
                while len(lost) == count:
                    check()
            except KeyboardInterrupt:
                pass
        assert check().ok and workload.check_all(place, 0)
        print(lost)
    """
    assert run_python(code, timeout=900) == "[]"


def points_interrupted(call):
    return int(run_python(f"from tests.stress.interrupts import *; print({call})", timeout=3000))


@pytest.mark.parametrize(
    ("make", "earlier"),
    [
        pytest.param("captured", [], marks=pytest.mark.slow),
        pytest.param("captured", [2], marks=pytest.mark.thorough),
        pytest.param("captured", [2, 3], marks=pytest.mark.slow),
        pytest.param("loaded", [], marks=pytest.mark.slow),
        pytest.param("loaded", [2], marks=pytest.mark.slow),
        pytest.param("loaded", [2, 3], marks=pytest.mark.thorough),
    ],
    ids=str,
)
@pytest.mark.slow_on("npu-opencl", "emulated_cuda")
def test_a_program_is_right_after_an_interrupt_anywhere(place_name, make, earlier, tmp_path):
    call = f"interrupt_a_program({place_name!r}, {make!r}, {str(tmp_path)!r}, {earlier})"
    assert points_interrupted(call) > 100


@pytest.mark.slow
def test_so_is_one_whose_weight_has_changed(place_name):
    assert points_interrupted(f"interrupt_a_change_of_weights({place_name!r})") > 100


@pytest.mark.slow
def test_so_is_a_check(place_name):
    assert points_interrupted(f"interrupt_a_check({place_name!r})") > 100


@pytest.mark.thorough
@pytest.mark.parametrize("changing", ["size", "float"])
def test_so_is_a_new_plan_when_the_cache_is_full(changing):
    assert points_interrupted(f"interrupt_a_full_plan_cache(8, {changing!r})") > 100


def calls_while_emptying(holder):
    """The Python functions that run as its items are freed. An interrupt would stop one."""
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    holder.clear()
    sys.setprofile(None)
    return calls


def test_no_interrupt_can_leave_packed_weights_to_the_next_array_with_their_id():
    constants.declare(weights := [np.ones(3)])
    constants.derived(weights[0], "packed", np.negative)
    address = id(weights[0])
    assert calls_while_emptying(weights) == []
    assert address not in constants._derived


def test_nor_leave_their_file_mapped():
    assert calls_while_emptying([np.asarray(storage._Mapping(memoryview(b"weights")))]) == []


@pytest.mark.places("npu")
def test_freeing_an_npu_tensor_runs_no_code_that_could_swallow_an_interrupt(place):
    assert calls_while_emptying([placeops.npu.empty((3,), "float32")]) == []


def test_ctrl_c_inside_a_finalizer_of_the_compiler_is_not_lost(tmp_path):
    code = """
        import signal, placeops
        from numba.core import event

        class Garbage:
            def __del__(self):
                signal.raise_signal(signal.SIGINT)

        class Litter(event.Listener):
            on_start = on_end = lambda self, event: Garbage() and None

        signal.signal(signal.SIGINT, signal.default_int_handler)
        event.register("numba:compile", Litter())
        try:
            placeops.run_op("silu", [1])
        except KeyboardInterrupt:
            print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "True"
